"""Reading of measured channel matrices from NumPy, MATLAB, Sionna and DeepMIMO files."""

import math
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from hana.errors import InvalidInput, TooLarge

MAX_ARRAY_ENTRIES = 1 << 27
"""The maximum size of an array: 1 GiB of complex64, or half a million 16 x 16 matrices."""
AXIS_NAMES = ("count", "rx", "tx", "path", "re-im")
_AXES_HINT = "name its axes in order with --matrices-axes (`axes` in Python), such as"
_SUGGESTED_NUMPY_AXES = {
    4: "count,rx,tx,count",  # DeepMIMO: users, rx, tx, subcarriers
    6: "count,rx,count,tx,path,count",  # Sionna RT's impulse response
    7: "count,count,rx,count,tx,path,count",  # Sionna PHY's impulse response
}
type Scaling = Literal["per_matrix", "keep_path_loss", "estimate"]
"""What is scaled to a mean power of 1.

'per_matrix' scales each nonzero matrix, 'keep_path_loss' the nonzero matrices together, and
'estimate' all matrices together. A channel estimate has one matrix for each block of a frame, so
none can be skipped.
"""


class MatrixFile(NamedTuple):
    """The matrices of a file, and how they were read."""

    matrices: np.ndarray  # complex64 [count, n_rx, n_tx]
    skipped_count: int  # all-zero matrices
    description: str  # the array, its axes and the scaling, for the user


def read_matrices(
    path: str | Path, variable: str | None, axes: str | None, max_antennas: int, scaling: Scaling
) -> MatrixFile:
    """Read channel matrices, and scale them to a mean power of 1.

    Args:
        path: A .npy, .npz or .mat file.
        variable: The name of the array to read, or None if the file has only one candidate.
        axes: The name of each axis, such as 'rx,tx,count,re-im'. `count` may repeat, `path` is
            summed, and `re-im` holds the real and imaginary parts. With None, `count` is the first
            axis of a NumPy file and the last of a MATLAB file.
        max_antennas: The maximum number of antennas in either array.
        scaling: See `Scaling`.

    Raises:
        InvalidInput: The file is unreadable, or its array is invalid or ambiguous.
    """
    source_label = repr(str(path))
    path = Path(path)
    is_matlab = path.suffix.lower() == ".mat"
    try:
        variable, array = (_read_matlab if is_matlab else _read_numpy)(path, variable)
    except InvalidInput:
        raise
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInput(f"cannot read matrices from {source_label}: {error}") from error
    if variable:
        source_label = f"{variable!r} in {source_label}"
    if array.dtype.kind not in "iufc" or array.ndim < 2 or not array.size:
        raise InvalidInput(
            f"{source_label} holds {array.dtype} of shape {array.shape}, "
            "not numbers of shape (count, n_rx, n_tx)"
        )
    names = (
        axes.replace(" ", "").split(",") if axes else _infer_axes(array, is_matlab, source_label)
    )
    matrices = _arrange_axes(array, names, source_label)
    if max(matrices.shape[1:]) > max_antennas:
        raise InvalidInput(
            f"{source_label} has shape {array.shape}, "
            f"read as {_describe_axes(array.shape, names)}, "
            f"over the limit of {max_antennas} antennas; "
            f"{_AXES_HINT} {'count,rx,tx' if is_matlab else 'rx,tx,count'}"
        )
    scaled = _scale_matrices(matrices, scaling, source_label)
    skipped_count = len(matrices) - len(scaled)
    description = (
        f"read {source_label} of shape {array.shape} as {_describe_axes(array.shape, names)}; "
        + (f"skipped {skipped_count} that are all zero; " if skipped_count else "")
        + f"scaled {'each' if scaling == 'per_matrix' else 'by one factor'} to a mean power of 1"
    )
    return MatrixFile(scaled, skipped_count, description)


def _scale_matrices(matrices: np.ndarray, scaling: Scaling, source_label: str) -> np.ndarray:
    """Return complex64 [count, n_rx, n_tx], without the all-zero matrices that `scaling` skips."""
    with np.errstate(over="ignore", invalid="ignore"):
        powers = np.mean(abs(matrices) ** 2, axis=(1, 2))
        if not 0 < powers.sum() < math.inf:
            raise InvalidInput(f"the matrices in {source_label} are all zero or not finite")
    if scaling != "estimate" and not powers.all():
        matrices = matrices[powers > 0]
        powers = powers[powers > 0]
    matrices /= np.sqrt(powers[:, None, None] if scaling == "per_matrix" else powers.mean())
    return matrices.astype(np.complex64)


def copy_read_only_matrices(matrices: Any, n_rx: int, n_tx: int) -> np.ndarray:
    """Validate matrices and return a read-only complex64 copy, so that its digest stays valid.

    Args:
        matrices: A numeric NumPy array [count, n_rx, n_tx], with a mean power near 1.
        n_rx: The expected number of receive antennas.
        n_tx: The expected number of transmit antennas.
    """
    if not isinstance(matrices, np.ndarray) or matrices.dtype.kind not in "iufc":
        actual_type = getattr(matrices, "dtype", type(matrices).__name__)
        raise InvalidInput(f"measured matrices must be a numeric NumPy array, not {actual_type}")
    if matrices.shape[1:] != (n_rx, n_tx) or not len(matrices):
        raise InvalidInput(
            f"measured matrices must have shape (count, {n_rx}, {n_tx}), not {matrices.shape}"
        )
    if not (peak := abs(matrices).max()) <= 1e4:
        raise InvalidInput(
            f"measured matrices must be finite, with mean power near 1; the peak is {peak:g}"
        )
    copy = np.array(matrices, np.complex64, order="C")
    copy.flags.writeable = False
    return copy


def _infer_axes(array: np.ndarray, is_matlab: bool, source_label: str) -> list[str]:
    """Return the axis names, or raise InvalidInput if the shape is ambiguous.

    An axis of length 1 may be a single antenna, so axes are identified by index, not by length.
    """
    shape = array.shape
    names = _suggest_axes(array.ndim, is_matlab)
    if array.dtype.kind != "c" and array.ndim > 2 and 2 in (shape[0], shape[-1]):
        other_names = _suggest_axes(array.ndim - 1, is_matlab)
        paired_names = [*other_names, "re-im"] if shape[-1] == 2 else ["re-im", *other_names]
        raise InvalidInput(
            f"{source_label} is real with shape {shape}, where an axis of 2 may be the real and "
            f"imaginary parts; {_AXES_HINT} {_describe_axes(shape, paired_names)} "
            f"or {_describe_axes(shape, names)}"
        )
    is_deepmimo_flat = not is_matlab and shape[3:] == (1,)
    is_sionna_flat = not is_matlab and shape[5:] == (1, 1) and shape[1] == shape[3] == 1
    if array.ndim > 3 and not (is_deepmimo_flat or is_sionna_flat):
        raise InvalidInput(
            f"{source_label} has shape {shape}, which is ambiguous; {_AXES_HINT} "
            f"{_describe_axes(shape, names)}. Use count for users, subcarriers and snapshots, "
            "and path for multipath components, which are summed"
        )
    return names


def _suggest_axes(axis_count: int, is_matlab: bool) -> list[str]:
    """Return the most common order of `axis_count` axes in a MATLAB or NumPy file."""
    counts = ["count"] * (axis_count - 2)
    if is_matlab:
        return ["rx", "tx", *counts]
    if axis_count in _SUGGESTED_NUMPY_AXES:
        return _SUGGESTED_NUMPY_AXES[axis_count].split(",")
    return [*counts, "rx", "tx"]


def _describe_axes(shape: tuple[int, ...], names: list[str]) -> str:
    """Format the axis names, and the matrices that they give for an array of `shape`."""
    count, n_rx, n_tx, path_count = (
        math.prod(length for length, name in zip(shape, names, strict=True) if name == axis)
        for axis in ("count", "rx", "tx", "path")
    )
    noun = "matrix" if count == 1 else "matrices"
    summed = f", summed over {path_count} paths" if path_count > 1 else ""
    antennas = f"{n_tx} transmit and {n_rx} receive antennas"
    return f"{','.join(names)} ({count} {noun} of {antennas}{summed})"


def _arrange_axes(array: np.ndarray, names: list[str], source_label: str) -> np.ndarray:
    """Convert an array whose axes are `names` to complex128 [count, n_rx, n_tx]."""
    has_unique_axes = names.count("rx") == names.count("tx") == 1 and names.count("re-im") <= 1
    if len(names) != array.ndim or not has_unique_axes or not set(names) <= set(AXIS_NAMES):
        raise InvalidInput(
            f"{source_label} has shape {array.shape}, so its axes need {array.ndim} names from "
            f"{', '.join(AXIS_NAMES)}, with rx and tx once each; not {','.join(names)!r:.80}"
        )
    array = array.transpose(
        sorted(range(len(names)), key=lambda axis: AXIS_NAMES.index(names[axis]))
    )
    if "re-im" in names:
        if array.shape[-1] != 2 or array.dtype.kind == "c":
            raise InvalidInput(
                f"the re-im axis of {source_label} must hold two real numbers, "
                f"not {array.shape[-1]} of {array.dtype}"
            )
        array = array[..., 0] + 1j * array[..., 1]
    if "path" in names:  # the frequency response at the carrier
        array = array.sum(tuple(range(-names.count("path"), 0)), dtype=np.complex128)
    return np.array(array, np.complex128, order="C").reshape(-1, *array.shape[-2:])


def _read_numpy(path: Path, variable: str | None) -> tuple[str, np.ndarray]:
    if path.suffix.lower() != ".npz":
        array = np.lib.format.open_memmap(path, mode="r")
        if variable is not None:
            raise InvalidInput(f"{str(path)!r} holds one unnamed array, not {variable!r:.40}")
        _select_variable(path, {"": array.shape}, "")
        return "", array
    with zipfile.ZipFile(path) as archive:
        shapes = {}
        for name in archive.namelist():
            with archive.open(name) as member:
                if np.lib.format.read_magic(member) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(member)
            if dtype.kind in "iufc":
                shapes[name.removesuffix(".npy")] = shape
    name = _select_variable(path, shapes, variable)
    with np.load(path) as arrays:
        return name, np.asarray(arrays[name])


def _read_matlab(path: Path, variable: str | None) -> tuple[str, np.ndarray]:
    with warnings.catch_warnings():  # importing SciPy adds a warning filter
        import h5py
        import scipy.io

    if not h5py.is_hdf5(path):  # up to version 7
        try:
            variables = scipy.io.whosmat(path)
        except (scipy.io.matlab.MatReadError, IndexError, NotImplementedError) as error:
            raise ValueError("the MATLAB file is truncated or invalid") from error
        numeric_classes = ("double", "single", "int", "uint")
        shapes = {
            name: shape
            for name, shape, matlab_class in variables
            if matlab_class.startswith(numeric_classes)
        }
        name = _select_variable(path, shapes, variable)
        return name, np.asarray(scipy.io.loadmat(path, variable_names=[name])[name])
    with h5py.File(path) as file:  # version 7.3: axes reversed, and complex numbers as pairs
        shapes = {
            name: node.shape[::-1]
            for name, node in file.items()
            if isinstance(node, h5py.Dataset)
            and node.attrs.get("MATLAB_class") not in (b"char", b"logical")
            and (node.dtype.kind in "iufc" or node.dtype.names == ("real", "imag"))
        }
        name = _select_variable(path, shapes, variable)
        array = np.asarray(file[name]).T
    return name, array["real"] + 1j * array["imag"] if array.dtype.names else array


def _select_variable(path: Path, shapes: dict[str, tuple[int, ...]], variable: str | None) -> str:
    """Return the name of the array to read. By default, matrices take priority over vectors."""
    if variable is None:
        matrix_names = [name for name, shape in shapes.items() if sum(n > 1 for n in shape) > 1]
        names = matrix_names or list(shapes)
        variable = names[0] if len(names) == 1 else None
    if variable is None or variable not in shapes:
        contents = (
            ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "no numeric array"
        )
        raise InvalidInput(
            f"{str(path)!r} holds {contents:.300}; name the array of matrices with "
            "--matrices-variable (`variable` in Python)"
        )
    if math.prod(shapes[variable]) > MAX_ARRAY_ENTRIES:
        raise TooLarge(f"{str(path)!r} holds more than the limit of {MAX_ARRAY_ENTRIES} numbers")
    return variable
