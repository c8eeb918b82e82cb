"""Build a text model's inputs from tokens: ids, attention mask, type ids and positions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Ints, Tensors
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.model.signature import CACHE_PREFIX, CACHE_SWITCH, InputSpec

ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}
"""Substring of an input's name → its role. The input that matches none takes the token ids."""
REMOVED_ID = -1
"""The placeholder id of a removed token."""


@dataclass(frozen=True)
class Padding:
    token_id: int = 0
    type_id: int = 0
    side: str = "right"
    length: int | None = None
    """The padded length of every row, if it is fixed."""


def assign_roles(inputs: tuple[InputSpec, ...]) -> dict[str, InputSpec]:
    """Return the inputs that take one value for each token, by role."""
    inputs = tuple(item for item in inputs if not item.name.startswith((CACHE_PREFIX, CACHE_SWITCH)))
    if any(item.name.startswith(("encoder_", "decoder_")) for item in inputs):
        raise SynergyError("Encoder-decoder models, such as T5, are not supported. Use a decoder or an encoder alone.")
    by_role = {
        next((role for substring, role in ROLES.items() if substring in item.name.lower()), "ids"): item
        for item in inputs
    }
    if len(by_role) < len(inputs) or "ids" not in by_role:
        raise SynergyError(
            f"The model takes {format_names(item.name for item in inputs)}, but a text provides only input_ids, "
            "attention_mask, token_type_ids, position_ids and past_key_values. Export it with no other inputs."
        )
    for item in inputs:
        if len(item.shape) != 1 or item.dtype.hasobject or item.batch_size == 0:
            raise SynergyError(
                f"The model's input '{item.name}' doesn't take numbers as [row, token]. Export the model so, "
                "or give its inputs as a table, without `tokenizer`."
            )
    return by_role


def create_empty_cache(inputs: tuple[InputSpec, ...], config: Mapping[str, Any]) -> dict[str, Array]:
    """Return one row of each cache input, for a sequence without earlier tokens."""
    cache: dict[str, Array] = {item.name: np.zeros(1, bool) for item in inputs if item.name == CACHE_SWITCH}
    for item in (item for item in inputs if item.name.startswith(CACHE_PREFIX)):
        shape = list(item.shape)
        if len(shape) == 3 and shape[1:] == [None, None]:  # The head size is symbolic in some exports.
            shape[2] = config.get("head_dim")
        if shape.count(None) != 1:
            raise SynergyError(f"The cache input '{item.name}' has an unknown layout. Export the model without it.")
        cache[item.name] = np.zeros((1, *(length or 0 for length in shape)), item.dtype)
    return cache


@dataclass(frozen=True)
class TextInputBuilder:
    inputs: Mapping[str, InputSpec]
    """Role → model input."""
    padding: Padding
    first_position: int = 0
    empty_id: int | None = None
    """The token of a row whose tokens are all removed. With None, such a row is all padding."""

    @property
    def ids_name(self) -> str:
        return self.inputs["ids"].name

    @property
    def fixed_length(self) -> int | None:
        return self.padding.length

    def pad_tokens(self, tokens: Array, pad_value: int) -> Array:
        pad_count = (self.fixed_length or len(tokens)) - len(tokens)
        widths = (pad_count, 0) if self.padding.side == "left" else (0, pad_count)
        return np.pad(tokens, widths, constant_values=pad_value)

    def build_row(self, ids: Ints, type_ids: Ints) -> dict[str, Array]:
        """Return the padded model inputs [1, token] of one text."""
        mask = self.pad_tokens(np.ones(len(ids), bool), False)
        by_role = {
            "ids": self.pad_tokens(ids, self.padding.token_id),
            "types": self.pad_tokens(type_ids, self.padding.type_id),
            "mask": mask,
            "positions": self._compute_positions(mask),
        }
        return {item.name: by_role[role][None].astype(item.dtype) for role, item in self.inputs.items()}

    def _compute_positions(self, mask: Array) -> Array:
        """Follow transformers: left padding, and any padding in RoBERTa, doesn't advance the position id."""
        if self.padding.side == "right" and not self.first_position:
            return np.broadcast_to(np.arange(mask.shape[-1]), mask.shape)
        positions: Array = self.first_position + mask.cumsum(axis=-1) - 1
        positions[~mask] = max(self.first_position - 1, 0)
        return positions

    def drop_removed_tokens(self, tensors: Tensors) -> Tensors:
        """Delete the REMOVED_ID tokens of each row, and pad it again as the tokenizer would."""
        is_present = tensors[self.ids_name] != REMOVED_ID
        if self.empty_id is not None and (is_empty := ~is_present.any(axis=1)).any():
            ids = tensors[self.ids_name].copy()
            ids[is_empty, 0], is_present[is_empty, 0] = self.empty_id, True
            tensors = {**tensors, self.ids_name: ids}
        width = self.fixed_length or int(is_present.sum(axis=1).max(initial=1))
        if self.padding.side == "left":
            order = np.argsort(is_present, axis=1, kind="stable")[:, -width:]
        else:
            order = np.argsort(~is_present, axis=1, kind="stable")[:, :width]
        mask = np.take_along_axis(is_present, order, axis=1)
        by_role = {"mask": mask, "positions": self._compute_positions(mask)}
        for role, pad_value in (("ids", self.padding.token_id), ("types", self.padding.type_id)):
            if role in self.inputs:
                reordered = np.take_along_axis(tensors[self.inputs[role].name], order, axis=1)
                by_role[role] = np.where(mask, reordered, pad_value)
        return {item.name: by_role[role].astype(item.dtype) for role, item in self.inputs.items()}
