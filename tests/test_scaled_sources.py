"""netCDF and NIfTI, which store integers but give floats, and of which one is not thread-safe."""

import threading
import time

import jax.numpy as jnp
import netCDF4
import nibabel
import numpy as np
import pytest

import accelbuf as ab
from support import assert_close, in_threads, random, run_python

VALUES = abs(random(2000, 50)) + 1


def scaled_variable(file, name):
    for axis, size in zip("tx", VALUES.shape, strict=True):
        if axis not in file.dimensions:
            file.createDimension(axis, size)
    variable = file.createVariable(name, "i2", ("t", "x"))
    variable.scale_factor, variable.add_offset = 0.001, 2.0
    return variable


@pytest.fixture(params=["netCDF4", "nibabel"])
def scaled(request, tmp_path):
    if request.param == "nibabel":
        image = nibabel.Nifti1Image(VALUES, np.eye(4))
        image.set_data_dtype(np.int16)
        nibabel.save(image, tmp_path / "a.nii")
        yield nibabel.load(tmp_path / "a.nii").dataobj
        return
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        scaled_variable(file, "a")[:] = VALUES
        yield file["a"]


def test_scaled_integers_are_read_as_floats(make_pool, tmp_path, scaled):
    pool, wanted = make_pool("64KiB"), np.asarray(scaled[:], np.float32)
    assert scaled.dtype == np.int16 and abs(wanted - VALUES).max() < 1e-3
    target = pool.zeros(VALUES.shape, residency="host")
    target[...] = scaled
    ab.save(tmp_path / "f", {"x": scaled})
    assert_close(ab.jit(jnp.mean, pool=pool)(scaled), wanted.mean())
    for found in (pool.put(scaled, residency="disk"), target, ab.load(tmp_path / "f", pool)["x"]):
        assert_close(found, wanted, 1e-6)
    assert_close(ab.jit(jnp.sin, pool=make_pool())(scaled), np.sin(wanted))


def test_floats_reach_a_scaled_target(pool, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        pool.put(VALUES).to_host(out=scaled_variable(file, "a"))
        np.testing.assert_allclose(file["a"][:], VALUES, atol=1e-3)


def test_a_source_that_hides_its_floats_until_it_is_read_is_refused(pool):
    class Source:
        shape, dtype = VALUES.shape, np.dtype("i2")

        def __getitem__(self, index):
            return VALUES[index] if VALUES[index].size else VALUES[index].astype("i2")

    with pytest.raises(ab.DTypeError, match="integers, but a slice of it is float32"):
        pool.put(Source())


def test_no_two_threads_are_inside_array_likes_at_once(make_pool):
    inside, clashes = set(), []

    class Variable:
        def __init__(self, values):
            self._values, self.dtype = values, values.dtype

        def _visit(self):
            inside.add(threading.get_ident())
            time.sleep(0.0005)
            clashes.extend(inside - {threading.get_ident()})
            inside.remove(threading.get_ident())
            return self._values

        shape = property(lambda self: self._visit().shape)

        def __getitem__(self, index):
            return self._visit()[index]

        def __setitem__(self, index, values):
            self._visit()[index] = values

    def work(index):
        pool, out = make_pool("64KiB", hardware=["cpu", "T4"][index % 2]), np.empty_like(VALUES)
        product = ab.jit(lambda a, w: a @ w, pool=pool)
        product(Variable(VALUES), Variable(np.eye(50, dtype="f4"))).to_host(out=Variable(out))
        assert_close(out, VALUES)

    in_threads(3, work)
    assert not clashes


@pytest.mark.slow
def test_netcdf_variables_in_several_threads_do_not_kill_the_process(tmp_path):
    script = """
        import sys, netCDF4, numpy as np, accelbuf as ab
        from support import in_threads, random
        with netCDF4.Dataset(sys.argv[1], "w") as file:
            file.createDimension("t", 8192), file.createDimension("x", 64)
            for name in "abcd":
                file.createVariable(name, "f4", ("t", "x"), zlib=True, chunksizes=(16, 64))[:] = 2
            def work(index, variables=list(file.variables.values())):
                total = ab.jit(lambda *xs: sum(xs).mean(), pool=ab.MemoryPool("1MiB"))
                assert [total(*variables).item() for _ in range(10)] == [8] * 10
            in_threads(4, work)
    """
    run_python(script, tmp_path / "a.nc")
