"""The routes, and their OpenAPI page."""

import importlib.metadata
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from camels_train.serving.http import bodies, schemas
from camels_train.serving.http.guard import Guard
from camels_train.serving.http.service import Service


def _taking(schema: type[schemas.Body]) -> dict[str, Any]:
    """For the page alone. A body is read within the limit, and parsed off the event loop."""
    content = {"application/json": {"schema": schema.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


def make_app(service: Service, token: str | None, is_public: bool) -> FastAPI:
    """``is_public`` is for any address but loopback."""
    limits = service.settings
    # This gives the page its button for the token. `Guard` does the checking.
    with_token = [Depends(HTTPBearer(auto_error=False))]
    app = FastAPIOffline(
        title="camels serve",
        version=importlib.metadata.version("camels-ext"),
        description=(
            f"A request may have {limits.max_body_bytes:,} bytes, {limits.max_rows:,} inputs and "
            f"{limits.max_pixels:,} pixels. A change is stored before it is acknowledged."
        ),
        redoc_url=None,
        redirect_slashes=False,
        dependencies=with_token if is_public else [],
        responses={"4XX": {"model": schemas.Refusal}, "503": {"model": schemas.Refusal}},
    )
    app.add_middleware(Guard, token=token, is_public=is_public)

    async def body_of(request: Request) -> bytes:
        return await bodies.read(request, limits.max_body_bytes)

    @app.get("/health")
    async def health() -> schemas.Health:
        """Whether the run's newest stage is loaded."""
        return schemas.Health(status="ok", stage=(await service.snapshot()).stage)

    @app.get("/model")
    async def model() -> schemas.About:
        """What the model takes and answers, and the server's limits."""
        return await service.about()

    @app.post("/predict", openapi_extra=_taking(schemas.Predict), response_model_exclude_unset=True)
    async def predict(request: Request) -> schemas.Predictions:
        """Answers a batch of inputs, in their order."""
        return await service.predict(await body_of(request))

    @app.post("/learn", openapi_extra=_taking(schemas.Learn), dependencies=with_token)
    async def learn(request: Request) -> schemas.Changed:
        """Learns rows as a new stage. A known row with a new label is a correction."""
        return await service.change(service.learn, await body_of(request))

    @app.post("/forget", openapi_extra=_taking(schemas.Forget), dependencies=with_token)
    async def forget(request: Request) -> schemas.Changed:
        """Erases rows, which cannot be undone. Or retires a class."""
        return await service.change(service.forget, await body_of(request))

    @app.post("/rename", openapi_extra=_taking(schemas.Rename), dependencies=with_token)
    async def rename(request: Request) -> schemas.Changed:
        """Renames a class, or joins two."""
        return await service.change(service.rename, await body_of(request))

    @app.post("/undo", openapi_extra=_taking(schemas.Undo), dependencies=with_token)
    async def undo(request: Request) -> schemas.Changed:
        """Takes back the latest change, whoever made it."""
        return await service.change(service.undo, await body_of(request))

    return app
