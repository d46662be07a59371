"""The fitted scale and offset of "int4", and which layers a model keeps wider."""

import numpy as np
import pytest
from support.checkpoints import write_llama

import tensorlab as tl


def round_trip(values, backend, **options):
    weight = tl.tensor(values, dtype="float32", device=backend)
    return tl.quantize(weight, "int4", **options).dequantize().numpy()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_fitting_beats_each_blocks_range_at_any_magnitude(backend, size):
    x = np.random.default_rng(0).standard_normal((200, 32))
    low, step = x.min(1, keepdims=True), np.ptp(x, 1, keepdims=True) / 15
    plain = np.mean((np.round((x - low) / step) * step + low - x) ** 2)
    assert np.mean((round_trip(x * size, backend) / size - x) ** 2) < 0.98 * plain


@pytest.mark.parametrize("block_size", [32, 2048])
def test_every_device_chooses_the_same_codes(backend, block_size):
    x = np.random.default_rng(0).standard_normal((64, 2048))
    found, wanted = (round_trip(x, device, block_size=block_size) for device in (backend, "numpy"))
    np.testing.assert_array_equal(found, wanted)


def test_equal_values_and_a_short_last_block_are_kept(backend):
    x = np.repeat([[0.0], [3.0], [-0.5]], 40, 1)
    x[1, 32:] = 100 + np.array([0, 1, 2, 3, 4, 5, 6, 15])
    np.testing.assert_array_equal(round_trip(x, backend), x)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(backend, bad):
    x = np.random.default_rng(0).standard_normal((2, 64))
    x[1, 5] = bad
    finite = np.isfinite(round_trip(x, backend)).reshape(4, 32)
    assert finite.sum(1).tolist() == [32, 32, 0, 32]


def test_five_bits_a_weight():
    assert tl.quantize(tl.ones((32, 64)), "int4").nbytes == 32 * 64 * 5 / 8


def test_the_types_of_files_are_no_choice():
    with pytest.raises(tl.InvalidValueError, match="int4"):
        tl.quantize(tl.ones((16, 256)), "q4_k")


def test_a_model_keeps_its_sensitive_layers_wider(tmp_path):
    write_llama(tmp_path)
    model = tl.from_pretrained(tmp_path, quantize="int4")
    schemes = {
        name.rpartition(".")[2]: layer.weight.scheme
        for name, layer in model.named_modules()
        if hasattr(layer, "weight_codes")
    }
    wide = {name for name, scheme in schemes.items() if scheme == "int8"}
    assert wide == {"embed_tokens", "lm_head", "k_proj", "v_proj"}
    assert {schemes[name] for name in schemes.keys() - wide} == {"int4"}
