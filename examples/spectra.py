"""A custom signal type: spectra in text files, with one wavelength and one value per line."""

import io

import numpy as np

from tnf_core.errors import SampleError
from tnf_core.kinds import Kind, Reading


class Spectra(Kind):
    extensions = ("spec",)

    size: tuple[int] = (64,)
    band: tuple[float, float] = (400, 700)

    def compute_wavelengths(self, count):
        return np.interp((np.arange(count) + 0.5) / count, [0, 1], self.band)

    def read(self, data, extension):
        try:
            wavelengths, values = np.loadtxt(io.BytesIO(data), unpack=True, ndmin=2)
        except ValueError as error:
            raise SampleError(f"not two columns of numbers: {error}") from error
        signal = np.interp(self.compute_wavelengths(*self.size), wavelengths, values)
        return Reading(signal[None])

    def write(self, values, frame):
        np.savetxt(
            file := io.BytesIO(), np.c_[self.compute_wavelengths(values.shape[1]), values[0]]
        )
        return "spec", file.getvalue()
