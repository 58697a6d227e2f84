from tests.support.prompts import make_codec, read

__all__ = ["make_codec", "read"]
