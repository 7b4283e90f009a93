"""The entry point of the `camels` command. It must run where the trainer's extra is missing."""

import importlib.util
import sys

# One module for each package of the extra.
EXTRA_MODULES = (
    *("bs4", "click", "filelock", "fsspec", "jinja2", "loky", "matplotlib", "numpy", "pandas"),
    *("PIL", "pyarrow", "python_calamine", "rich", "scipy", "sklearn", "torchvision"),
)


def main() -> None:
    missing = [name for name in EXTRA_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(
            f"camels needs the trainer's dependencies ({', '.join(missing)} not found).\n"
            'Install the extra camels-ext[train]: in the source folder, pip install ".[train]"'
        )
    from camels_train.cli import camels, terminal

    sys.excepthook = terminal.show_crash
    camels(prog_name="camels")


if __name__ == "__main__":
    main()
