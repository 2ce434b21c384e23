workspace(name = "carls")

load("//tools:workspace.bzl", "carls_workspace")

carls_workspace()

register_toolchains("@carls_tensorflow//:python_toolchain")
