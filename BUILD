load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "prefilter_lib",
    srcs = glob(["prefilter/**/*.py"]),
    imports = ["."],
)

[
    py_library(
        name = package + "_lib",
        srcs = glob([package + "/**/*.py"]),
        deps = [":prefilter_lib"],
    )
    for package in ("attacks", "bfnet", "halftone")
]

py_library(
    name = "defenselab_lib",
    srcs = glob(["defenselab/**/*.py"]),
    data = glob(["defenselab/report/templates/*.html"]),
    deps = [
        ":attacks_lib",
        ":bfnet_lib",
        ":halftone_lib",
        ":prefilter_lib",
    ],
)

COMMANDS = ("train", "eval", "export")

[
    py_binary(
        name = command,
        srcs = [command + ".py"],
        deps = [":defenselab_lib"],
    )
    for command in COMMANDS
]

TESTS = glob(["tests/test_*.py"])

[
    py_test(
        name = test[len("tests/"):-len(".py")],
        timeout = "long",
        srcs = [test] + glob(
            ["tests/*.py"],
            exclude = TESTS,
        ),
        args = [test],
        data = [command + ".py" for command in COMMANDS] + glob([
            "*.md",
            "benchmarks/*.py",
            "docs/**",
            "tests/stored/**",
        ]) + [
            "LICENSE",
            "pyproject.toml",
        ],
        main = "tests/run_pytest.py",
        deps = [":defenselab_lib"],
    )
    for test in TESTS
]
