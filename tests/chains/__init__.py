"""Any chain of public stages is right or refused.

`sources.py`, `pixels.py`, `rows.py` and `stages.py` say what each one means, as a plain generator: the oracle.
`drawing.py` draws
chains of them, and `checks.py` holds streamflow to their meaning. Nothing here imports a private part of streamflow.

To add a stage, write its meaning in `stages.py` or `pixels.py`. To add an option, list its values there, and use
it in the meaning.
"""
