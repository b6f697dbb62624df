import numpy as np
import pytest
import torch

from streamflow.video.cuda import nvdec
from streamflow.video.cuda.pixels import Coding
from streamflow.video.pixels.planes import view
from tests.footage import make_video


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Three videos of different sizes, large enough for NVDEC. Frame n of video v shows 1000 v + n."""
    folder = tmp_path_factory.mktemp("videos")
    sizes = [(30, (160, 192)), (45, (192, 160)), (100, (180, 320))]
    return [
        str(make_video(folder / f"{number}.mp4", frames, size=size, start=1000 * number))
        for number, (frames, size) in enumerate(sizes)
    ]


class SoftwareDecoder(nvdec.NvdecDecoder):
    """Takes NVDEC's place where there is no GPU, so that everything around it is tested there too."""

    def open(self):
        self.context = self.setup.create()

    def coding_of(self, frame):
        self._check_form(frame, frame.format.name)
        return Coding(10 if "10" in frame.format.name else 8, frame.colorspace, frame.color_range == 2)

    def planes_of(self, frames, bits):
        dtype = np.uint8 if bits == 8 else np.int16
        luma, *chroma = (np.stack([view(frame.planes[at], 1, dtype) for frame in frames]) for at in range(3))
        return torch.from_numpy(luma), torch.from_numpy(np.concatenate(chroma, 3))


@pytest.fixture
def pool(monkeypatch):
    """The decoders that `decode(device="cuda")` uses: the GPU's, or else software ones with frames on the CPU."""
    if torch.cuda.is_available():
        yield nvdec.decoder_pool(torch.device("cuda", torch.cuda.current_device()))
        return
    cpu = torch.device("cpu")
    pool = nvdec.DecoderPool(cpu, 2**30)
    monkeypatch.setattr(nvdec, "NvdecDecoder", SoftwareDecoder)
    monkeypatch.setattr("streamflow.video.cuda.reader.decoder_pool", lambda device: pool)
    monkeypatch.setattr("streamflow.stages.decode.stage.resolve_gpu", lambda device, **_: device and cpu)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine they would spin for each other
    yield pool
    torch.set_num_threads(threads)
