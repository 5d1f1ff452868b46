"""A model over HTTP, with a page to teach it from. It needs the extra `serve`."""

from perdure.errors import import_extra

for _module in ("fastapi", "uvicorn", "python_multipart"):
    import_extra(_module, "serve")

from perdure.service.app import create_app  # noqa: E402
from perdure.service.guards import Access  # noqa: E402
from perdure.service.running import serve  # noqa: E402

__all__ = ["Access", "create_app", "serve"]
