"""The entry point of the `camels` command. It must run where the trainer's extra is missing."""

import importlib.util
import sys

_NEEDED = ("click", "rich", "sklearn", "matplotlib", "PIL", "charset_normalizer")


def main() -> None:
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(
            f"camels needs the trainer's dependencies ({', '.join(missing)} not found).\n"
            'Install the extra camels-ext[train]: in the source folder, pip install ".[train]"'
        )
    from camels_train.cli import camels

    camels(prog_name="camels")


if __name__ == "__main__":
    main()
