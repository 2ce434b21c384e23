from carls_lite._cli import main

raise SystemExit(main())
