"""Random clips of two seconds with their sound.

python examples/samples/sound.py videos/
"""

import sys

import streamflow as sf

loader = (
    sf.clips(sys.argv[1], frames=16, fps=8, sampling="random")
    | sf.decode(audio=16000)
    | sf.resize(112, 112, fit="crop")
    | sf.batch(2)
)
for batch in loader:
    sound, heard = batch.extras["audio"], batch.extras["audio_valid"].any(axis=1)
    print(f"frames {list(batch.frames.shape)}, sound {list(sound.shape)}, heard {heard.tolist()}")
