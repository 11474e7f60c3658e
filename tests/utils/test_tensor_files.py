import dataclasses

import numpy as np
import pytest
import torch
from safetensors import safe_open

from apl_gym.errors import InputError
from apl_gym.utils.tensor_files import TensorFormat, load_metadata, load_tensors, save_tensors

FLAT = TensorFormat("toy", 1, "a toy")
AS_JSON = dataclasses.replace(FLAT, as_json=True)


@pytest.mark.parametrize(
    ("file_format", "stored"),
    [(FLAT, {"format": "toy", "version": "1", "by": "me"}), (AS_JSON, {"toy": '{"version": 1, "by": "me"}'})],
)
def test_tensors_and_arrays_come_back_with_their_metadata(tmp_path, file_format, stored):
    weight = torch.arange(6.0).reshape(2, 3).requires_grad_()
    given = {"weight": weight, "shared": weight.T, "array": np.arange(3)[::-1], "scalar": np.array(2.0)}
    save_tensors(path := tmp_path / "new/toy", file_format, given, {"by": "me"})
    with safe_open(path, "pt") as file:
        assert file.metadata() == stored
    tensors, metadata = load_tensors(path, file_format)
    assert metadata == load_metadata(path, file_format) == {"by": "me"}
    path.write_bytes(b"")
    assert {name: value.tolist() for name, value in tensors.items()} == {
        name: value.tolist() for name, value in given.items()
    }


@pytest.mark.parametrize("file_format", [FLAT, AS_JSON])
@pytest.mark.parametrize(
    ("changes", "message"), [({"name": "other"}, "but not a toy"), ({"version": 2}, "version 2.*a later apl-gym")]
)
def test_another_format_or_version_is_refused(tmp_path, file_format, changes, message):
    save_tensors(tmp_path / "toy", dataclasses.replace(file_format, **changes), {"a": torch.ones(1)})
    with pytest.raises(InputError, match=message):
        load_tensors(tmp_path / "toy", file_format)


@pytest.mark.parametrize(("name", "hint"), [("absent", ""), ("text", ""), ("", "That is a folder")])
def test_what_cannot_be_read_is_named(tmp_path, name, hint):
    (tmp_path / "text").write_text("no tensors here")
    with pytest.raises(InputError, match=f"Cannot read a toy from .*{name}.*{hint}"):
        load_tensors(tmp_path / name, FLAT)
