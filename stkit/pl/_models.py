"""Bokeh models as plain descriptions, which a page embeds as they are and a server builds or updates.

A map costs 80 ms through HoloViews and Bokeh's classes, and 2 ms as a description.
"""

import json
from dataclasses import replace
from typing import Any
from uuid import uuid4

import bokeh.models
import bokeh.plotting
import numpy as np
from bokeh.core.property.vectorization import Field
from bokeh.core.serialization import Serializable, Serializer
from bokeh.core.types import ID


class Model(Serializable):
    """The name of a class of `bokeh.models`, and the values of its properties."""

    def __init__(self, kind: str, **properties: Any) -> None:
        self.kind, self.properties = kind, properties
        self.built: Any = None  # the real model
        self.given: dict[str, Any] = {}  # what the real model was last given

    def to_serializable(self, serializer: Serializer) -> Any:
        name = ID(uuid4().hex)
        serializer.add_ref(self, {"id": name})
        attributes = serializer.encode_struct(**self.properties)
        return {"type": "object", "name": self.kind, "id": name, "attributes": attributes}

    def matches(self, other: Any) -> bool:
        """Whether the real model of `other` can become this one's. A new `name` asks for a new model."""
        return (
            isinstance(other, Model)
            and other.built is not None
            and (other.kind, other.properties.get("name")) == (self.kind, self.properties.get("name"))
            and other.properties.keys() == self.properties.keys()
        )


def embed(model: Model) -> str:
    """HTML that draws a model on a page that has loaded BokehJS."""
    root, place = Serializer(deferred=False).encode(model), f"stkit-{uuid4().hex}"
    item = {"root_id": root["id"], "doc": {"version": bokeh.__version__, "roots": [root]}}
    content = json.dumps(item, default=lambda buffer: buffer.to_base64()).replace("<", r"\u003c")
    return f'<div id="{place}"></div><script>Bokeh.embed.embed_item({content}, "{place}")</script>'


def build(new: Any, old: Any = None) -> Any:
    """`new` with real models for its descriptions. Those built for `old` are kept, and given only what differs."""
    if isinstance(new, list | tuple):
        earlier = dict(enumerate(old)) if isinstance(old, list | tuple) else {}
        return type(new)(build(item, earlier.get(place)) for place, item in enumerate(new))
    if isinstance(new, dict):
        return {
            key: build(item, old.get(key) if isinstance(old, dict) else None) for key, item in new.items()
        }
    if isinstance(new, Field):
        return replace(new, transform=build(new.transform, getattr(old, "transform", None)))
    if not isinstance(new, Model):
        return new
    if new.built is None and new.matches(old):
        new.built, old.built = old.built, None
        new.given = build(new.properties, old.properties)
        new.built.update(**{key: own for key, own in new.given.items() if not _same(own, old.given[key])})
    elif new.built is None:
        new.given = build(new.properties)
        new.built = _construct(new.kind, new.given)
    return new.built


def _construct(kind: str, properties: dict[str, Any]) -> Any:
    if kind != "Figure":
        return getattr(bokeh.models, kind)(**properties)
    figure = bokeh.plotting.figure(tools=[], x_axis_type=None, y_axis_type=None)
    figure.update(**properties)
    return figure


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")
    return type(a) is type(b) and a == b
