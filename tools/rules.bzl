"""Rules that run the same commands as setup.py.

The kernels must match the ABI of TensorFlow's wheel whatever C++ toolchain a workspace has
registered, so these take the place of cc_binary. Equal commands also let ccache serve both builds.
"""

load("@carls_tensorflow//:toolchain.bzl", "PYTHON", "TOOLCHAIN")
load(":recipe.bzl", "COMPILE_FLAGS")

# Takes the object, the source, pairs of a link's name and its folder, "--" and the command.
# Nothing reads object.d, but ccache would tell the command from setup.py's without it.
_COMPILE = """\
set -eu
object=$PWD/$1 source=$2
shift 2
stage=$(mktemp -d)
trap 'rm -r "$stage"' EXIT
while [ "$1" != -- ]; do
  ln -s "$(realpath -ms "$2")" "$stage/$1"
  shift 2
done
shift
cd "$stage"
"$@" -MMD -MF object.d -c "$source" -o "$object"
"""

def _in_repository(file):
    """Returns the same path whether or not this repository is the main one."""
    return file.owner.name if file.is_source else "generated/" + file.basename

def _generated_sources_impl(ctx):
    args = ctx.actions.args()
    args.add(ctx.file._script)
    args.add("--root", ctx.label.workspace_root or ".")
    args.add("--python-out", "/".join([ctx.bin_dir.path, ctx.label.workspace_root]))
    args.add("--cpp-out", ctx.outputs.cpp_outs[0].dirname)
    args.add("--tensorflow-version", TOOLCHAIN.tensorflow_version)
    args.add_all("--protos", ctx.files.protos, map_each = _in_repository)
    args.add_all("--op-sources", ctx.files.op_sources, map_each = _in_repository)
    ctx.actions.run(
        executable = PYTHON,
        arguments = [args],
        inputs = ctx.files.protos + [ctx.file._script],
        outputs = ctx.outputs.python_outs + ctx.outputs.cpp_outs,
        mnemonic = "CarlsGenerate",
        use_default_shell_env = True,
    )

generated_sources = rule(
    doc = "Runs generate.py.",
    implementation = _generated_sources_impl,
    attrs = {
        "protos": attr.label_list(allow_files = [".proto"]),
        "op_sources": attr.label_list(allow_files = [".cc"]),
        "python_outs": attr.output_list(),
        "cpp_outs": attr.output_list(),
        "_script": attr.label(default = ":generate.py", allow_single_file = True),
    },
)

def _compile(ctx, source):
    path = _in_repository(source)
    output = ctx.actions.declare_file("_objects/{}/{}.o".format(ctx.label.name, path))
    links = dict(TOOLCHAIN.header_links, kernels = (ctx.label.workspace_root or ".") + "/kernels")
    if not source.is_source:
        links["generated"] = source.dirname
    ctx.actions.run_shell(
        command = _COMPILE,
        arguments = [output.path, path] + [part for link in links.items() for part in link] +
                    ["--"] + TOOLCHAIN.compiler + COMPILE_FLAGS + TOOLCHAIN.compile_flags,
        inputs = [source] + ctx.files.hdrs + ([] if source.is_source else ctx.files.included_srcs),
        outputs = [output],
        env = {"TENSORFLOW_VERSION": TOOLCHAIN.tensorflow_version},
        mnemonic = "CarlsCompile",
        progress_message = "Compiling " + path,
        use_default_shell_env = True,
    )
    return output

def _kernel_library_impl(ctx):
    objects = [_compile(ctx, source) for source in ctx.files.srcs]
    args = ctx.actions.args()
    args.add_all(TOOLCHAIN.compiler + ["-shared"])
    args.add(ctx.file.exports, format = "-Wl,--version-script=%s")
    args.add_all(objects + TOOLCHAIN.link_flags + ctx.attr.linkopts)
    args.add("-o", ctx.outputs.out)
    ctx.actions.run_shell(
        command = '"$@"',
        arguments = [args],
        inputs = objects + [ctx.file.exports],
        outputs = [ctx.outputs.out],
        mnemonic = "CarlsLink",
        progress_message = "Linking %{output}",
        use_default_shell_env = True,
    )

kernel_library = rule(
    doc = "A shared library that is compiled against TensorFlow.",
    implementation = _kernel_library_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = [".cc"]),
        "hdrs": attr.label_list(allow_files = [".h"]),
        "included_srcs": attr.label_list(allow_files = [".cc"], doc = "What generated srcs include."),
        "exports": attr.label(allow_single_file = [".map"], mandatory = True),
        "linkopts": attr.string_list(),
        "out": attr.output(mandatory = True),
    },
)
