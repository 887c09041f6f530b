"""Files and inputs that are refused, and the inputs that are generated."""

import os

import numpy as np
from absl.testing import absltest, parameterized

from jaxval import UsageError
from jaxval.frontends.models import open_model, target_for
from jaxval.frontends.models.feeds import feeds_for
from tests import support
from tests.models import building
from tests.models.building import LiteRtModel, normal

PRODUCT = "(float[rows,8] x) => (float[] y) { y = MatMul(x, w) }"
TEXT = """(int64[batch,length] ids, int64[batch,length] mask, float[batch,16] x) => (float[] y) {
    flat = Identity(ids)  y = Gather(table, flat)  q = QuantizeLinear(x, s, z)
}"""


@building.needs_onnx
class OnnxFileTest(support.TestCase):
    def with_external_data(self, location):
        folder, model = self.folder() / "model", building.onnx_model(PRODUCT, w=normal(8, 4))
        (tensor,) = model.graph.initializer
        folder.mkdir()
        for each in (folder, folder.parent):
            (each / "w.bin").write_bytes(b"\0" * 4 + tensor.raw_data)
        for key, value in {"location": location, "offset": "4", "length": "128"}.items():
            tensor.external_data.add(key=key, value=value.format(folder=folder))
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        (folder / "model.ONNX").write_bytes(model.SerializeToString())
        return folder / "model.ONNX"

    def test_external_data_is_read(self):
        network = open_model(self.with_external_data("w.bin"))
        np.testing.assert_array_equal(network.constants["w"], normal(8, 4))

    @parameterized.parameters(
        ("gone.bin", "'gone.bin' is missing"),
        ("../w.bin", "outside the model's folder"),
        ("{folder}/../w.bin", "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
        ("short.bin", "is truncated"),
    )
    def test_bad_external_data_is_refused(self, location, words):
        path = self.with_external_data(location)
        (path.parent / "link.bin").symlink_to(path.parent.parent / "w.bin")
        (path.parent / "short.bin").write_bytes(b"\0" * 100)
        self.assertRaisesRegex(UsageError, words, open_model, path)

    def test_links_to_files_that_lie_side_by_side_are_followed(self):
        blob, snapshot = self.with_external_data("w.bin"), self.folder()
        for name in (blob.name, "w.bin"):
            (snapshot / name).symlink_to(blob.with_name(name))
        self.assertIn("w", open_model(snapshot / blob.name).constants)

    def test_a_damaged_file_is_refused(self):
        path = building.onnx_file(self.folder(), PRODUCT, w=normal(8, 4))
        whole = path.read_bytes()
        for data in (whole[:100], whole[:2], b"\x93NUMPY", b""):
            path.write_bytes(data)
            self.assertRaisesRegex(UsageError, "truncated|empty", open_model, path)
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
        self.assertRaisesRegex(UsageError, "git lfs pull", open_model, path)
        os.truncate(path, 2**31)
        self.assertRaisesRegex(UsageError, "2,147,483,648 bytes, of .* at most", open_model, path)

    def test_a_target_must_run_the_format(self):
        path = self.folder() / "model.onnx"
        self.assertRaisesRegex(UsageError, "no such file", open_model, path)
        self.assertRaisesRegex(
            UsageError, "an .onnx or a .tflite", open_model, path.with_suffix(".pt")
        )
        self.assertRaisesRegex(UsageError, "runs no .onnx file|needs", target_for, path, "litert")


@building.needs_onnx
class FeedsTest(support.TestCase):
    def setUp(self):
        constants = {"table": normal(50, 4), "s": 2.0, "z": np.uint8(0)}
        self.ports = open_model(building.onnx_file(self.folder(), TEXT, **constants)).ports

    def test_inputs_suit_what_the_model_does_with_them(self):
        feeds = feeds_for(self.ports, {"mask": np.zeros((40, 7), np.int32)}, seed=0)
        self.assertEqual((feeds["ids"].shape, feeds["mask"].dtype), ((40, 7), np.int64))
        self.assertEqual((feeds["ids"].min(), feeds["ids"].max()), (0, 49))
        self.assertAlmostEqual(feeds["x"].mean(), 255, delta=15)
        self.assertTrue(feeds_for(self.ports, {}, seed=0)["mask"].all())

    @parameterized.parameters(
        ({"idz": np.ones((1, 2))}, "Did you mean 'ids'"),
        ({3: np.ones((1, 2))}, "only inputs are ids, mask, x"),
        ({0: np.ones((1, 2)), "ids": np.ones((1, 2))}, "ids is given twice"),
        ({"x": np.ones((1, 2))}, r"must have shape \(batch, 16\), got \(1, 2\)"),
        ({"ids": np.full((1, 2), 0.5)}, "must have dtype int64, got float64"),
        ({"x": np.ones((1, 16), np.uint8)}, "must have dtype float32, got uint8"),
    )
    def test_a_wrong_input_is_refused(self, given, words):
        self.assertRaisesRegex(UsageError, words, feeds_for, self.ports, given, 0)

    def test_a_huge_input_is_not_generated(self):
        port = self.ports[0]._replace(shape=(2**20, 2**20))
        self.assertRaisesRegex(UsageError, "elements, of .* at most", feeds_for, [port], {}, 0)


@building.needs_litert
class LiteRtFileTest(support.TestCase):
    def test_a_damaged_file_is_refused(self):
        model = LiteRtModel()
        model.node("ADD", [model.input((64,)), normal(64)], model.tensor((64,)), "Add")
        path = model.saved(self.folder())
        whole = path.read_bytes()
        for length in range(1, len(whole) - 8, 23):
            path.write_bytes(whole[:length])
            self.assertRaisesRegex(UsageError, "truncated|another format", open_model, path)


if __name__ == "__main__":
    absltest.main()
