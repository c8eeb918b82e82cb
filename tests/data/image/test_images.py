import json
import pickle

import numpy as np
import pytest
from PIL import Image, ImageFilter

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.image.configs import read_config
from synergy_cli.data.image.transforms import read_image
from synergy_cli.methods.base import BinaryMethod
from synergy_cli.methods.registry import METHODS
from synergy_cli.runner.job import open_job
from synergy_cli.runner.paths import PathAliases
from synergy_cli.runner.provenance import RunMetadata
from synergy_cli.spec.loader import load_spec
from synergy_cli.spec.schema import Preprocess
from tests.support import brute_force
from tests.support.media import (
    SIZE,
    compute_image_scores,
    compute_integrated_gradients,
    save_image_model,
    save_random_image,
)

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
CELLS = np.arange(6).reshape(2, 3).repeat(4, axis=0).repeat(4, axis=1)
BINARY = [name for name, method in METHODS.items() if isinstance(method, BinaryMethod)]


def normalize_pixels(pixels):
    return (pixels / 255 - np.array(MEAN)) / STD


def compute_score(pixels):
    return compute_image_scores(normalize_pixels(np.broadcast_to(pixels, (*SIZE, 3))))[1]


def compute_synergies(pixels, background, regions):
    def evaluate_coalition(present):
        return compute_score(np.where(np.isin(regions, present)[..., None], pixels, background))

    return brute_force.compute_synergies(evaluate_coalition, regions.max() + 1)


@pytest.fixture
def pixels(tmp_path):
    return save_random_image(tmp_path / "a.png")


@pytest.fixture
def options(tmp_path, pixels):
    return {
        "model": save_image_model(tmp_path / "model.onnx"),
        "inputs": str(tmp_path / "a.png"),
        "baseline": "black",
        "preprocess": {"mean": MEAN, "std": STD},
        "regions": "2x3",
        "target": 1,
    }


@pytest.mark.parametrize(("layout", "shape"), [("chw", None), ("hwc", None), ("chw", (None, None, None))])
def test_every_binary_method_on_a_grid(tmp_path, options, pixels, layout, shape):
    options["preprocess"]["resize"] = SIZE
    result = explain(**options | {"model": save_image_model(tmp_path / "m.onnx", layout, shape)}, method=BINARY)
    phi = compute_synergies(pixels, 0, CELLS)
    assert result.features[:4] == ("cell[0,0]", "cell[0,1]", "cell[0,2]", "cell[1,0]")
    for method, explanation in zip(BINARY, result, strict=True):
        assert explanation.values == pytest.approx(brute_force.distribute_synergies(phi, method, 2, 6), abs=2e-5)


def test_integrated_gradients_of_each_pixel(options, pixels):
    [explanation] = explain(**options | {"regions": "pixels"}, method="integrated-gradients")
    masks = np.eye(96).reshape(96, *SIZE, 1)
    assert explanation.details["derivatives"].startswith("graph")
    assert explanation.sets[13] == ("pixel[1,1]",)
    assert explanation.values == pytest.approx(
        compute_integrated_gradients(compute_score, 0.0 * pixels, pixels, masks), abs=2e-4
    )


def test_gradient_methods_on_regions_match_those_on_a_table(tmp_path, options, pixels):
    methods = [name for name in METHODS if name not in BINARY]
    np.save(tmp_path / "x.npy", normalize_pixels(pixels).transpose(2, 0, 1)[None])
    np.save(tmp_path / "b.npy", normalize_pixels(0 * pixels).transpose(2, 0, 1)[None])
    groups = {
        f"band {index}": [f"image[?,{row},*" for row in range(8)[2 * index : 2 * index + 2]] for index in range(4)
    }
    table = explain(options["model"], tmp_path / "x.npy", tmp_path / "b.npy", groups=groups, target=1, method=methods)
    image = explain(**options | {"regions": "4x1"}, method=methods)
    assert len(image) == 4
    np.testing.assert_allclose(image.values, table.values, atol=1e-4)


def test_baselines_are_defined_before_normalization(tmp_path, options, pixels):
    first_baseline, second_baseline = (
        save_random_image(tmp_path / "b/1.png", 1),
        save_random_image(tmp_path / "b/2.png", 2),
    )
    expected = {
        "black": compute_score(0),
        "white": compute_score(255),
        "zeros": compute_image_scores(np.zeros((*SIZE, 3)))[1],
        "mean": compute_score(pixels.mean(axis=(0, 1))),
        "blur:2": compute_score(np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(2)))),
        str(tmp_path / "b/1.png"): compute_score(first_baseline),
        str(tmp_path / "b"): (compute_score(first_baseline) + compute_score(second_baseline)) / 2,
    }
    for baseline, value in expected.items():
        assert explain(**options | {"baseline": baseline})[0].baseline_prediction == pytest.approx(value, abs=1e-5)


def test_channel_order_and_bytes(tmp_path, options, pixels):
    bgr = explain(**options | {"preprocess": options["preprocess"] | {"channels": "bgr"}})
    assert bgr.predictions == pytest.approx([compute_score(pixels[..., ::-1])], abs=1e-5)
    as_bytes = explain(
        **options | {"model": save_image_model(tmp_path / "m.onnx", "hwc", dtype=np.uint8), "preprocess": None}
    )
    assert as_bytes.predictions == pytest.approx([compute_image_scores(pixels / 255)[1]], abs=1e-5)


def test_a_function_takes_images(options, pixels):
    options["preprocess"] |= {"layout": "hwc", "resize": "8x12"}
    result = explain(**options | {"model": lambda batch: np.array([compute_image_scores(image) for image in batch])})
    assert result.predictions == pytest.approx([compute_score(pixels)])


def read_pixels(path, **preprocess):
    return np.asarray(read_image(str(path), Preprocess(**{"crop": SIZE, "channels": "rgb"} | preprocess))[0])


def test_bit_depth_palette_alpha_and_exif_are_applied(tmp_path, pixels):
    path, gray = tmp_path / "x.png", pixels[..., 0]
    Image.fromarray(gray).save(path)
    assert (read_pixels(path) == gray[..., None]).all()
    Image.fromarray(gray.astype(np.uint16) * 257).save(path)
    assert (read_pixels(path) == gray[..., None]).all()

    indexed = Image.fromarray((gray % 2).astype(np.uint8)).convert("P")
    indexed.putpalette([10, 20, 30, 200, 100, 0])
    indexed.save(path, transparency=0)
    assert (read_pixels(path) == np.where(gray[..., None] % 2, [200, 100, 0], 255)).all()

    Image.fromarray(np.dstack([pixels, np.full(SIZE, 51, np.uint8)])).save(path)
    assert read_pixels(path) == pytest.approx(0.2 * pixels + 0.8 * 255, abs=1)
    assert read_pixels(path, transparent="black") == pytest.approx(0.2 * pixels, abs=1)
    assert (read_pixels(path, transparent="ignore") == pixels).all()

    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "x.jpg", exif=exif, quality=100, subsampling=0)
    assert abs(read_pixels(tmp_path / "x.jpg") - pixels.astype(int)).max() < 6


def test_resize_preserves_aspect_ratio_and_crop_is_centered(tmp_path):
    large = save_random_image(tmp_path / "x.png", size=(33, 50))
    resized = np.asarray(Image.fromarray(large).resize((16, 11), Image.Resampling.BICUBIC))
    assert (read_pixels(tmp_path / "x.png", resize=11, resample="bicubic") == resized[2:10, 2:14]).all()
    assert (
        read_pixels(tmp_path / "x.png", resize=11, resample="bicubic", centring="floor") == resized[1:9, 2:14]
    ).all()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"pretrained_cfg": {"input_size": [3, 224, 224], "crop_pct": 0.95, "mean": MEAN, "std": STD}},
            {"resize": 235, "crop": (224, 224), "resample": "bicubic", "centring": "round", "std": STD},
        ),
        (
            {"feature_extractor_type": "ViTFeatureExtractor", "size": 224},
            {"resize": (224, 224), "crop": None, "resample": "bilinear", "mean": [0.5]},
        ),
        (
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.875},
            {"resize": 256, "crop": 224, "centring": "floor"},
        ),
        (
            {"image_processor_type": "MobileViTImageProcessorFast", "size": {"shortest_edge": 288}},
            {"resize": 288, "crop": (256, 256), "channels": "bgr", "std": [1]},
        ),
        # The next ones were confirmed against the tensors of transformers 5.27 and timm 1.1.
        (
            {"image_processor_type": "MobileViTImageProcessor", "do_normalize": True, "do_center_crop": None},
            {"resize": 224, "crop": None, "channels": "bgr", "mean": [0], "std": [1]},
        ),
        (
            {"image_processor_type": "ViTImageProcessor", "do_normalize": None, "do_rescale": None},
            {"mean": [0], "std": [1], "white": 255},
        ),
        ({"image_processor_type": "ViTImageProcessor", "do_flip_channel_order": True}, {"channels": None}),
        ({"image_processor_type": "SiglipImageProcessor"}, {"resize": (224, 224)}),
        ({"image_processor_type": "SiglipImageProcessor", "size": 96}, {"resize": 96, "crop": None}),
        (
            {"image_processor_type": "ConvNextImageProcessor", "size": 400, "crop_pct": None},
            {"resize": (400, 400), "crop": None},
        ),
        ({"image_processor_type": "CLIPImageProcessor", "use_square_size": True}, {"resize": (224, 224)}),
        ({"image_processor_type": "LevitImageProcessor"}, {"resize": 256, "crop": (224, 224)}),
        ({"image_processor_type": "PoolFormerImageProcessor"}, {"resize": 248, "crop": (224, 224)}),
        ({"image_processor_type": "SegformerImageProcessor", "do_center_crop": True}, {"crop": None}),
        (
            {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True},
            {"resize": (346, 346), "mean": [1.5], "std": [0.25]},
        ),
        ({"image_processor": {"image_processor_type": "BlipImageProcessor"}}, {"resize": (384, 384)}),
        (
            {"pretrained_cfg": {"input_size": [3, 224, 224], "crop_pct": None, "crop_mode": None}},
            {"resize": 256, "mean": [0.485, 0.456, 0.406]},
        ),
    ],
)
def test_configs(tmp_path, config, expected):
    (tmp_path / "c.json").write_text(json.dumps(config))
    assert read_config(tmp_path / "c.json").model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("Detr", {}, "is for DetrImageProcessor"),
        ("ViT", {"do_pad": True}, "do_pad is True"),
        ("ViT", {"auto_map": {"AutoImageProcessor": "own.Code"}}, "auto_map"),
        ("ViT", {"resample": None}, "resample is null"),
        ("ViT", {"image_mean": None}, "image_mean is null"),
        ("ViT", {"image_std": 0}, "std can't be 0"),
        ("ViT", {"size": 10**6}, "invalid resize"),
        ("ViT", {"do_center_crop": True}, "crop_size is null"),
        ("CLIP", {"size": {"shortest_edge": 224, "longest_edge": 300}}, "longest_edge"),
        ("ConvNext", {"size": 224, "crop_pct": None}, "crop_pct is null"),
        ("ConvNext", {"size": [224, 224]}, "requires shortest_edge"),
        ("ViT", {"pretrained_cfg": {"input_size": [3, 8, 8], "crop_mode": "border"}}, "crop_mode is border"),
    ],
)
def test_unsupported_settings_are_rejected_by_name(tmp_path, family, settings, message):
    (tmp_path / "c.json").write_text(json.dumps({"image_processor_type": f"{family}ImageProcessor"} | settings))
    with pytest.raises(SynergyError, match=message):
        read_config(tmp_path / "c.json")


def test_the_model_type_selects_an_unnamed_processor(tmp_path):
    (tmp_path / "c.json").write_text('{"size": 224}')
    with pytest.raises(SynergyError, match="no image_processor_type"):
        read_config(tmp_path / "c.json")
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    assert read_config(tmp_path / "c.json").resize == 256


@pytest.mark.parametrize("settings", [{"do_resize": None}, {"size": {"shortest_edge": 8}}])
def test_a_processor_without_a_crop_never_crops_or_stretches(tmp_path, options, pixels, settings):
    config = {"image_processor_type": "ViTImageProcessor", "image_mean": MEAN, "image_std": STD}
    (tmp_path / "c.json").write_text(json.dumps(config | settings))
    save_random_image(tmp_path / "b.png", size=(8, 20))
    fitting, wide = explain(**options | {"preprocess": tmp_path / "c.json", "inputs": str(tmp_path / "*.png")})
    assert fitting.prediction == pytest.approx(compute_score(pixels), abs=1e-5)
    assert "do_center_crop off" in wide.message


def test_a_config_beside_the_model_is_used_and_named(tmp_path, options, pixels, caplog):
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 12}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config | {"image_mean": MEAN, "image_std": STD}))
    assert explain(**options | {"preprocess": None}).predictions == pytest.approx([compute_score(pixels)], abs=1e-5)
    assert "preprocessor_config.json" in caplog.text


def test_a_mask_is_cropped_with_its_image(tmp_path, options):
    large = save_random_image(tmp_path / "a.png", size=(10, 16))
    mask = np.full((10, 16), 7, np.uint8)
    mask[:5], mask[:, 11:], mask[0] = 3, 200, 0  # the crop leaves out region 0
    Image.fromarray(mask).save(tmp_path / "mask.png")
    options["preprocess"]["crop"] = SIZE
    result = explain(**options | {"regions": tmp_path / "mask.png"}, groups={"sky": ["region[3]"]})
    phi = compute_synergies(large[1:9, 2:14], 0, np.searchsorted([0, 3, 7, 200], mask[1:9, 2:14]))
    assert result.features == ("region[0]", "sky", "region[7]", "region[200]")
    assert result.values[0] == pytest.approx(brute_force.distribute_synergies(phi, "shapley-taylor", 2, 4), abs=2e-5)


def test_per_image_masks(tmp_path, options):
    for name in "abc":
        save_random_image(tmp_path / f"photos/{name}.png")
    Image.fromarray(np.where(CELLS[..., None] < 3, [255, 0, 0], 0).astype(np.uint8)).save(tmp_path / "a-mask.png")
    Image.new("L", (5, 50)).save(tmp_path / "b-mask.png")
    overrides = {"inputs": tmp_path / "photos", "regions": str(tmp_path / "{stem}-mask.png")}
    first, wrong, missing = explain(**options | overrides)
    assert first.features == ("region[#000000]", "region[#ff0000]")
    assert "is 5 × 50" in wrong.message
    assert "c-mask.png can't be read" in missing.message


def test_fixed_regions_retain_their_pixels(options, pixels):
    [explanation] = explain(**options, fixed=["cell[0,*"])
    assert explanation.features == ("cell[1,0]", "cell[1,1]", "cell[1,2]")
    assert explanation.baseline_prediction == pytest.approx(
        compute_score(np.where(CELLS[..., None] < 3, pixels, 0)), abs=1e-5
    )


def test_superpixels_follow_edges(tmp_path, options):
    halves = np.where(np.arange(12)[:, None] < 6, [250, 10, 10], [10, 10, 250]).astype(np.uint8)
    pixels = np.broadcast_to(halves, (*SIZE, 3))
    Image.fromarray(pixels).save(tmp_path / "a.png")
    job = open_job(load_spec(None, options | {"regions": "superpixels:6"}))
    [chunk] = job.dataset.iter_chunks()
    regions = chunk.inputs.feature_index["image"].reshape(3, *SIZE)[0]
    assert 2 <= chunk.inputs.feature_count <= 8
    assert not set(regions[:, :5].ravel()) & set(regions[:, 7:].ravel())
    expected = brute_force.distribute_synergies(
        compute_synergies(pixels, 0, regions), "shapley-taylor", 2, chunk.inputs.feature_count
    )
    assert explain(**options | {"regions": "superpixels:6"})[0].values == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("baseline", ["black", "blur"])
def test_a_sharded_directory_with_a_corrupt_file(tmp_path, options, baseline):
    images = [
        save_random_image(tmp_path / f"in/{name}.png", seed) for seed, name in enumerate(["0", "1", "2", "deep/3"])
    ]
    (tmp_path / "in/1.png").write_bytes((tmp_path / "in/1.png").read_bytes()[:90])
    (tmp_path / "in/notes.txt").write_text("no image")
    (tmp_path / "in/._0.png").write_text("left by macOS")
    options |= {"inputs": str(tmp_path / "in"), "baseline": baseline}
    full_result = explain(**options, out=tmp_path / "out.csv")
    assert [explanation.status for explanation in full_result] == ["ok", "failed", "ok", "ok"]
    assert full_result.predictions[[0, 2, 3]] == pytest.approx(
        [compute_score(images[index]) for index in (0, 2, 3)], abs=1e-5
    )
    shard_result = explain(**options, rows="1:", shard="2/2")
    assert (len(shard_result), shard_result[0].row, shard_result[0].source) == (1, 2, str(tmp_path / "in/2.png"))
    assert shard_result.values[0] == pytest.approx(full_result.values[2], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "crane\ncat\r\ncrane\n"),
        ("labels.json", '["crane", "cat", "crane"]'),
        ("config.json", '{"id2label": {"2": "crane", "0": "crane", "1": "cat"}}'),
        ("index.json", '{"0": ["n1", "crane"], "1": ["n2", "cat"], "2": ["n3", "crane"]}'),
    ],
)
def test_labels_name_the_output_columns(tmp_path, options, pixels, name, content):
    (tmp_path / name).write_text(content)
    names, options = ["crane #0", "cat", "crane #2"], options | {"labels": tmp_path / name}
    assert (
        explain(**options | {"target": None})[0].target
        == names[compute_image_scores(normalize_pixels(pixels)).argmax()]
    )
    assert explain(**options)[0].target == "cat"
    assert list(pickle.loads(pickle.dumps(open_job(load_spec(None, options)).file)).labels) == names


def test_a_changed_mask_changes_the_run_fingerprint(tmp_path, options):
    fingerprints = []
    for mask in (CELLS, CELLS[::-1]):
        np.save(tmp_path / "mask.npy", mask)
        fingerprints.append(
            RunMetadata(
                open_job(load_spec(None, options | {"regions": tmp_path / "mask.npy"})), PathAliases({})
            ).get_fingerprint()
        )
    assert fingerprints[0] != fingerprints[1]


def test_paths_in_a_spec_are_relative_to_it_and_names_are_not(tmp_path, options):
    (tmp_path / "l.txt").write_text("a\nb\nc")
    (tmp_path / "s.yaml").write_text(
        "model: model.onnx\ninputs: '*.png'\nbaseline: blur:3\nregions: 1x2\nlabels: l.txt\npreprocess: {white: 1}"
    )
    assert explain(spec=tmp_path / "s.yaml").run["baseline"] == {"kind": "blur", "radius": 3}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"preprocess": None}, "how its images are normalised"),
        ({"preprocess": "imagenet"}, "3 × 224 × 224, but .* 3 × 8 × 12"),
        ({"preprocess": {"maen": 1}}, "Did you mean 'mean'"),
        ({"preprocess": {"mean": [1, 2]}}, "one for each channel"),
        ({"preprocess": {"std": 0}}, "can't be 0"),
        ({"regions": "9x9"}, "doesn't fit 8 × 12"),
        ({"regions": "superpixel"}, "not known"),
        ({"regions": "pixels", "order": 5}, "values a row, past the limit"),
        ({"baseline": "median"}, "black, white, blur"),
        ({"labels": ["a", "b"]}, "has 2 names, but .* 3 columns"),
        ({"id": "name"}, "`id` is for tables, and the inputs are images"),
        ({"inputs": "missing.png"}, "no PNG or JPEG image at missing.png"),
    ],
)
def test_invalid_options_are_rejected(options, changes, message):
    with pytest.raises(SynergyError, match=message):
        explain(**options | changes)


def test_an_extreme_aspect_ratio_exceeds_the_resize_limit(tmp_path):
    Image.new("L", (60_000, 1)).save(tmp_path / "x.png")
    with pytest.raises(SynergyError, match="past the limit"):
        read_pixels(tmp_path / "x.png", resize=256)
