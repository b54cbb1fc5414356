"""torch_npu.testing."""

import contextlib
import math
import os
import random
import sys
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import torch_npu
from anynpu.testing import baselines

with mock.patch.dict(os.environ):  # the import chooses devices for PyTorch's generic tests
    from torch_npu.testing import common_distributed, common_utils, decorator, testcase

CASE = testcase.TestCase()
NAN, INF = math.nan, math.inf


def npu(values, dtype=None):
    return lambda: torch.tensor(values, dtype=dtype, device="npu")


def ones(wrong=0, by=1.0, dtype=torch.float32, base=1.0):
    return lambda: torch.tensor([base + by] * wrong + [base] * (20_000 - wrong), dtype=dtype).npu()


def expect(failure):
    return pytest.raises(AssertionError, match=failure) if failure else contextlib.nullcontext()


def made(*values):
    return [value() if callable(value) else value for value in values]


def run_case(case):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    return result


@pytest.mark.parametrize(
    ("x", "y", "options", "failure"),
    [
        (npu([1.0, 2.0]), np.float32([1, 2]), {}, None),
        (npu(1.5), 1.5, {}, None),
        (npu(1), 1.5, {}, "1 of 1"),
        (npu([]), npu([]), {}, None),
        (ones(wrong=2), ones(), {}, None),
        (ones(wrong=3), ones(), {}, r"3 of 20000 elements .* is 1, at \(0,\)"),
        (ones(wrong=3), ones(), {"prec": 1e-3}, None),
        (ones(wrong=20, dtype=torch.half), ones(dtype=torch.half), {}, None),
        (ones(wrong=21, dtype=torch.half), ones(dtype=torch.half), {}, "21 of"),
        (ones(wrong=100, base=1e5), ones(base=1e5), {}, None),
        (ones(wrong=100, by=5e-5, base=0), ones(base=0), {}, None),
        (ones(wrong=1, dtype=torch.bfloat16), ones(dtype=torch.bfloat16), {}, "1 of"),
        (ones(1, dtype=torch.bfloat16), ones(dtype=torch.bfloat16), {"prec16": 0.5}, None),
        (npu([NAN], torch.bfloat16), npu([NAN], torch.bfloat16), {}, "NaN"),
        (ones(1, by=-1, dtype=torch.bool), ones(dtype=torch.bool), {}, "1 of"),
        (npu([NAN, INF, 1]), npu([NAN, INF, 1]), {}, None),
        (ones(wrong=1, by=NAN), ones(), {}, "NaNs are in different places"),
        (npu([INF]), npu([1.0]), {}, "1 of 1"),
        (npu([INF]), npu([-INF]), {}, "1 of 1"),
        (npu([-100], torch.int8), npu([100], torch.int8), {}, "is 200"),
        (npu([1j]), npu([-1j]), {}, "is 2"),
        (npu([1.0]), npu([[1.0]]), {}, "shapes differ"),
        (npu([1.0], torch.half), npu([1.0]), {}, "dtypes differ"),
        (npu([1.0], torch.half), npu([1.0]), {"auto_trans_dtype": True}, None),
        ([1.0, (2.0, 3.0)], [1.0, (2.0, 4.0)], {"message": "why"}, r"at \[1\]: at \[1\]: .* : why"),
        (npu([1.0, 2.0], torch.half), [1, 2], {}, None),
        ([1, 3], npu([1.0, 2.0]), {}, "1 of 2"),
        (npu([1.0]), None, {}, "cannot compare Tensor with NoneType"),
    ],
)
def test_assert_rtol_equal(x, y, options, failure):
    with expect(failure):
        CASE.assertRtolEqual(*made(x, y), **options)


@pytest.mark.parametrize(
    ("x", "y", "options", "failure"),
    [
        (npu([1.0, NAN]), torch.tensor([1.000005, NAN]), {}, None),
        (npu([1.0]), torch.tensor([1.0001]), {}, "1 of 1"),
        (npu([1.0]), torch.tensor([1.0001]), {"prec": 1e-3}, None),
        (npu([NAN]), npu([1.0]), {}, "1 of 1"),
        (npu([INF]), npu([INF]), {}, "allow_inf"),
        (npu([INF]), npu([INF]), {"allow_inf": True}, None),
        (npu([INF]), npu([-INF]), {"allow_inf": True}, "1 of 1"),
        (npu([1]), npu([1.0]), {}, None),
        (npu([1]), npu([1.0]), {"exact_dtype": True}, "dtypes differ"),
        (npu([2**60]), npu([2**60 + 1]), {}, "1 of 1"),
        (npu([[3.0]]), 3, {}, None),
        (npu([[1], [2]]), [1, 2], {}, None),
        (npu([0.1], torch.half), torch.tensor([0.1]), {}, None),
        (torch.tensor([0.1]).half(), torch.tensor([0.1]), {}, "1 of 1"),
        ([1.0], [1.0, 2.0], {}, "lengths differ"),
        ({"a": 0.3}.values(), [0.1 + 0.2], {}, None),
        (np.array(["a"]), np.array(["b"]), {}, "!="),
        (2**70, 2**70 + 1, {}, "!="),
        (npu([[1, 2]]), [[1, 2]], {}, None),
        (npu([[1, 2]]), [[1, 3]], {}, "2 != 3"),
        (npu([1]), None, {}, "cannot compare"),
        (torch.Size([2, 3]), (2, 3), {}, None),
        ({"a": [0.3, "x"]}, {"a": [0.1 + 0.2, "x"]}, {}, None),
        ({"a": "x"}, {"a": "y"}, {"prec": "why"}, r"at \['a'\]: 'x' != 'y' : why"),
        ({"a": 1}, {"b": 1}, {}, "keys differ"),
    ],
)
def test_assert_equal(x, y, options, failure):
    with expect(failure):
        CASE.assertEqual(*made(x, y), **options)


def test_assert_not_equal():
    x = torch.tensor([1.0, INF], device="npu")
    CASE.assertNotEqual(x, x + 1e-3)
    CASE.assertNotEqual(x, x[:1])
    CASE.assertNotEqual(1e-9, 0)
    with expect("equal to within 0.01"):
        CASE.assertNotEqual(x, x + 1e-3, 1e-2)


@pytest.mark.parametrize(("variable", "seed"), [("", 666), ("5", 5)])
def test_a_case_selects_the_device_and_seeds_each_test(variable, seed, monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "1")
    monkeypatch.setenv("SEED", variable)
    seen = []

    class Case(testcase.TestCase):
        def test_first(self):
            seen.append((torch.npu.current_device(), torch.npu.initial_seed(), random.random()))

        test_second = test_first

    with torch.npu.device(0):
        run_case(Case)
    assert seen == [(1, seed, random.Random(seed).random())] * 2


def test_a_bad_device_setting(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "first")
    with pytest.raises(ValueError, match="SET_NPU_DEVICE='first'"):
        common_utils.get_npu_device()


def test_create_common_tensor(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "1")
    np.random.seed(0)
    host, copy = common_utils.create_common_tensor([np.float16, 29, (3, 4)], 2, 5)
    assert np.array_equal(host, np.random.RandomState(0).uniform(2, 5, (3, 4)).astype(np.float16))
    assert copy.device == torch.device("npu:1") and torch.equal(copy.cpu(), host)
    with pytest.raises(ValueError, match="7 is not an npu format"):
        common_utils.create_common_tensor([np.float16, 7, (3, 4)], 2, 5)


@pytest.mark.parametrize(
    ("dtype", "lowest", "highest"),
    [(torch.float16, -5, 5), (torch.int32, -5, 5), (torch.bool, 0, 1)],
)
def test_create_dtype_tensor(dtype, lowest, highest):
    host, copy = common_utils.create_dtype_tensor((50, 20), dtype, device="npu:1")
    assert (host.dtype, host.shape, copy.device) == (dtype, (50, 20), torch.device("npu:1"))
    assert torch.equal(copy.cpu(), host)
    assert (float(host.min()), float(host.max())) == pytest.approx((lowest, highest), abs=0.2)
    assert common_utils.create_dtype_tensor((50, 20), dtype, no_zero=True)[0].all()


def is_skipped(skip):
    @skip
    class Whole(unittest.TestCase):
        def test(self):
            pass

    class One(unittest.TestCase):
        @skip
        def test(self):
            pass

    whole, one = (bool(run_case(case).skipped) for case in (Whole, One))
    assert whole == one
    return one


@pytest.mark.parametrize(
    ("chip", "family"),
    [
        ("Ascend910B3", "Ascend910B"),
        ("Ascend910_9391", "Ascend910_93"),
        ("Ascend950", "Ascend950"),
        ("Ascend310P3", "Ascend310P"),
    ],
)
def test_supported_devices_asks_when_the_test_runs(chip, family, monkeypatch):
    listed, unlisted = (common_utils.SupportedDevices([name]) for name in (family, "Ascend910"))
    monkeypatch.setattr(torch.npu, "get_device_name", lambda index: f"{chip} (anynpu on a CPU)")
    assert not is_skipped(listed) and is_skipped(unlisted)


def test_skips_by_toolkit_and_device_count():
    version, count = torch_npu.utils.get_cann_version(module="CANN"), torch.npu.device_count()
    assert not is_skipped(common_utils.SkipIfNotGteCANNVersion(version))
    assert is_skipped(common_utils.SkipIfNotGteCANNVersion("99.0.RC1"))
    assert not is_skipped(common_distributed.skipIfUnsupportMultiNPU(count))
    assert is_skipped(common_distributed.skipIfUnsupportMultiNPU(count + 1))


def test_instantiate_tests():
    seen = {}

    @decorator.instantiate_tests
    class Case(unittest.TestCase):
        @decorator.Dtypes(torch.half, torch.int8)
        @decorator.Formats(0, 29)
        def test_both(self, device, out_dtype, npu_format):
            assert device == "npu"
            seen[self._testMethodName] = (out_dtype, npu_format)

        @unittest.skip("to see that marks survive")
        @decorator.Dtypes(torch.half)
        def test_skipped(self, dtype):
            self.fail()

        def test_plain(self, device):
            seen["test_plain"] = device

    assert len(run_case(Case).skipped) == 1
    assert seen == {
        "test_both_float16_0": (torch.half, 0),
        "test_both_float16_29": (torch.half, 29),
        "test_both_int8_0": (torch.int8, 0),
        "test_both_int8_29": (torch.int8, 29),
        "test_plain": "npu",
    }


def test_instantiate_ops_tests():
    seen = []
    entry = mock.Mock(dtypesIfNPU=[torch.half, torch.float], formats=[2])
    entry.name = "abs"
    entry.get_decorators = lambda case, test, device, dtype, _: (
        [unittest.skip("")] * (dtype == torch.half)
    )

    @decorator.instantiate_ops_tests([entry])
    class Case(unittest.TestCase):
        def test_it(self, dtype, op, npu_format):
            seen.append((self._testMethodName, dtype, op, npu_format))

    assert len(run_case(Case).skipped) == 1
    assert seen == [("test_it_abs_float32_2", torch.float, entry, 2)]


def test_the_smaller_assertions(monkeypatch):
    # unittest's assertWarns looks into every module, and transformers' lazy ones need torchvision.
    for name in [each for each in sys.modules if each.startswith("transformers.")]:
        monkeypatch.delitem(sys.modules, name)
    CASE.assertExpectedInline("a", """a""")
    CASE.assertAlmostEqual(torch.ones(2).npu(), torch.ones(2) + 1e-3, places=2)
    CASE.assertWarns(lambda: warnings.warn("x", stacklevel=1))
    with CASE.assertWarns(UserWarning):
        CASE.assertRtolEqual([1.0], [1.0, 2.0])
    with CASE.maybeWarnsRegex(UserWarning, "x"):
        warnings.warn("x", stacklevel=1)
    with expect("unexpected warnings"), CASE.maybeWarnsRegex(UserWarning, "x"):
        warnings.warn("y", stacklevel=1)
    sparse, indices, values = CASE.genSparseTensor((3, 4, 2), 2, 5, True)
    dense = torch.zeros(3, 4, 2).index_put(tuple(indices), values, accumulate=True)
    CASE.assertTensorsSlowEqual(CASE.safeToDense(sparse), dense)
    for failing in (
        lambda: CASE.assertExpectedInline("a", """b"""),
        lambda: CASE.assertAlmostEqual(1.0, 1.1, delta=0.01),
        lambda: CASE.assertWarns(lambda: None, "why"),
        lambda: CASE.assertNotWarn(lambda: warnings.warn("x", stacklevel=1)),
        lambda: CASE.assertObjectIn([], [[]]),
        lambda: CASE.assertTensorsSlowEqual(dense, dense.double()),
        lambda: CASE.assertExpectedRaises(ValueError, int, "x"),
    ):
        with pytest.raises(AssertionError):
            failing()


def test_a_test_is_timed_against_its_baseline(monkeypatch, tmp_path):
    class Case(testcase.TestCase):
        def test(self):
            assert self.npu_device == "npu:0"

    monkeypatch.setattr(baselines, "PERF_TEST_ENABLE", True)
    monkeypatch.setattr(baselines, "PerfBaseline", common_utils.Baseline(tmp_path / "times"))
    run_case(Case)
    common_utils.dump_baseline()
    assert common_utils.Baseline(tmp_path / "times").get_baseline(Case("test").id()) > 0
    baselines.PerfBaseline.set_baseline(Case("test").id(), 1e-12)
    with expect("Performance test failed"):
        run_case(Case)


def test_the_smaller_helpers():
    for host, device in common_utils.test_2args_broadcast(torch.add):
        assert host.shape == (2, 3, 4, 5) and np.allclose(host, device)
    with common_utils.freeze_rng_state():
        first = torch.rand(1)
    assert first == torch.rand(1)
    assert list(common_utils.iter_indices(torch.empty(2, 1))) == [(0, 0), (1, 0)]
    control, scaled, *_, data, loss, _ = common_utils._create_scaling_case()
    assert loss(control(data[0][0]), scaled(data[0][0])) == 0 and control is not scaled
    with torch_npu.profiler.profile() as profile:
        data[0][0].abs()
    assert common_utils.check_operators_in_prof(["aten::abs"], profile, ["aten::neg"])
    assert not common_utils.check_operators_in_prof([], profile, ["aten::abs"])


def test_bad_variants():
    with pytest.raises(TypeError, match="torch dtypes, but got 'half'"):
        decorator.Dtypes("half")
    with pytest.raises(ValueError, match="5 is not an npu format"):
        decorator.Formats(5)
    with pytest.raises(ValueError, match="would never run"):
        decorator.Formats()


def test_with_comms_joins_two_ranks(run_python, tmp_path):
    code = f"""
        import os, torch, torch.distributed as dist
        from torch_npu.testing.common_distributed import with_comms
        from torch_npu.testing.testcase import TestCase, run_tests

        class Case(TestCase):
            world_size, rank, file_name = 2, int(os.environ["RANK"]), "{tmp_path / "store"}"

            @with_comms
            def test_sum(self):
                total = torch.tensor(self.rank + 1, device=self.device_type)
                dist.all_reduce(total)
                print(total.item(), total.device)

        run_tests()
    """

    def run_rank(rank):
        return run_python(code, RANK=rank, GLOO_SOCKET_IFNAME="lo", timeout=120).stdout

    with ThreadPoolExecutor() as pool:
        last_lines = [output.splitlines()[-1] for output in pool.map(run_rank, range(2))]
    assert last_lines == ["3 npu:0", "3 npu:1"]


def test_with_comms_leaves_the_group_when_the_test_fails(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    @common_distributed.with_comms(backend="gloo")
    def failing(self):
        raise KeyError(dist.get_backend())

    with pytest.raises(KeyError, match="gloo"):
        failing(mock.Mock(world_size=1, rank=0, file_name=None))
    assert not dist.is_initialized()


def test_init_pg_refuses_groups_that_could_never_form(tmp_path):
    with pytest.raises(ValueError, match="need a file_name"):
        common_distributed.init_pg("gloo", world_size=2)
    with pytest.raises(ValueError, match="rank must be from 0 to 0"):
        common_distributed.init_pg("gloo", rank=1)
    with pytest.raises(unittest.SkipTest, match="needs 99 npu devices"):
        common_distributed.init_pg("hccl", world_size=99, file_name=str(tmp_path / "store"))


def test_pytorchs_generic_tests_run_on_npu_alone(run_python):
    code = """
        import unittest, torch_npu.testing
        from torch.testing._internal.common_device_type import instantiate_device_type_tests
        from torch.testing._internal.common_utils import TestCase

        class TestGeneric(TestCase):
            def test_device(self, device):
                print(device)

        instantiate_device_type_tests(TestGeneric, globals())
        unittest.main()
    """
    assert run_python(code).stdout == "npu:0\n"
