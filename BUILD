# Dependencies come from the Python on PATH: install them with `pip install ".[dev]"`.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

py_library(
    name = "library",
    srcs = glob(["kerasx/**/*.py"]),
    data = ["kerasx/py.typed"],
    imports = ["."],
)

py_library(
    name = "example_common",
    srcs = ["examples/common.py"],
    data = glob(["examples/*.cfg"]),
    imports = ["examples"],
    deps = [":library"],
)

[
    py_binary(
        name = name,
        srcs = ["examples/%s.py" % name],
        deps = [":example_common"],
    )
    for name in [
        "custom_gans",
        "custom_trainers",
        "fine_tune",
        "launch_workers",
        "train_classifier",
        "train_ensemble",
        "train_gan",
        "train_inpainter",
        "train_language_model",
        "tune_classifier",
    ]
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob([
        "benchmarks/*.py",
        "examples/*.py",
        "tests/**/*.py",
    ]),
    data = glob([
        "docs/*.md",
        "tests/reference/**",
        "tests/stored/**",
    ]) + [
        ".ci/stages.sh",
        "README.md",
        "constraints.txt",
        "pyproject.toml",
    ],
    deps = [":example_common"],
)

[
    py_test(
        name = path.removesuffix(".py").replace("/", "_"),
        size = "large",
        srcs = ["tests/bazel_main.py"],
        args = [path],
        legacy_create_init = False,
        main = "tests/bazel_main.py",
        deps = [":test_support"],
    )
    for path in glob(["tests/**/test_*.py"])
]
