from carls_ops._cli import main

raise SystemExit(main())
