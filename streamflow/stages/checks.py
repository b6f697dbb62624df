"""What several stages ask of their input."""

from streamflow.engine.plan import Stage
from streamflow.engine.spec import Spec
from streamflow.video.request import ClipRequest, DecodedClip


def need_decoded(stage: Stage, spec: Spec) -> None:
    if spec.item in (ClipRequest, DecodedClip):
        raise stage.refuse("its input is not decoded yet: put decode() before it")
