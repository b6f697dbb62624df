"""Any chain of public stages is right or refused.

`meanings/` says what each one means, as a plain generator: the oracle. `drawing.py` draws chains of them, and
`checks.py` holds streamflow to their meaning. Nothing here imports a private part of streamflow.

To add a stage, write its meaning in `meanings/stages.py` or `meanings/pixels.py`. To add an option, list its values
there, and use it in the meaning.
"""
