"""Whole models, built from the ops. This package needs the extra `models`."""

from linattn.errors import MissingExtraError

try:
    import gguf  # noqa: F401
    import huggingface_hub  # noqa: F401
    import jinja2  # noqa: F401
    import tokenizers  # noqa: F401
except ImportError as missing:
    raise MissingExtraError(
        f"models need {missing.name}, from the extra linattn[models]: install linattn again with it, as in "
        "`pip install '.[models]'` in a checkout, or `pip install 'linattn[models] @ URL'`"
    ) from missing
