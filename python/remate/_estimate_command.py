"""The Python half of `remate estimate`. The program passes it a path and its options as JSON."""

import json
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

_NO_FIT, _BAD_INPUT = 1, 2


def _without_code(table: dict[str, Any]) -> dict[str, Any]:
    """Drops the config's keys that can name a module or a kernel to load."""
    return {
        key: value
        for key, value in table.items()
        if not key.startswith("_")
        and not key.endswith(("auto_map", "_implementation", "pipelines"))
    }


def read_config(path: Path) -> dict[str, Any]:
    file = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(file.read_bytes(), object_hook=_without_code)
    except OSError as error:
        raise ValueError(f"cannot read {file.name}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"the config is not JSON: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ValueError("the config has no 'model_type', so it is not one of transformers")
    return config


def main(path: str, options: str) -> int:
    os.environ["HF_HUB_OFFLINE"] = "1"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    try:
        config = read_config(Path(path))  # before the frameworks, which take seconds to load
        from remate.torch._tools.hugging_face import Request, answer

        text, fits = answer(config, Request(**json.loads(options)))
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        print(f"remate: estimate needs {error.name}: install it with pip", file=sys.stderr)
        return _BAD_INPUT
    except Exception as error:  # a model's code may raise anything on a config that makes no sense
        reason = " ".join(str(error).split()) or type(error).__name__
        print(f"remate: {path}: {reason}", file=sys.stderr)
        return _BAD_INPUT
    print(text)
    return 0 if fits else _NO_FIT


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
