"""Whole models, built from the ops. This package needs the extra `models`."""

from linattn.errors import MissingExtraError

try:
    import gguf  # noqa: F401
    import huggingface_hub  # noqa: F401
    import jinja2  # noqa: F401
    import tokenizers  # noqa: F401
except ImportError as missing:
    raise MissingExtraError(
        f"models need {missing.name}, from the extra linattn[models]: `pip install '.[models]'` in a checkout"
    ) from missing
