"""What the scene holds, and the alerts that it should raise."""

from tests.monitor.prometheus.programs import ODD_NAME

NAME = 'train"} or up{a=~".*|\'$x'
ODD_LABEL = ODD_NAME.replace("`", "_")
DELAY_S = 0.11
WINDOW_S = 4
LIVING = ("ours", "site", "faults", "healthy", "resting", "validating", "twice")

# The instance, the pipeline, and the alert.
ALERTS = {
    ("killed", None, "ProcessDied"),
    ("killed app", None, "ProcessDied"),
    ("loop raised", None, "ProcessDied"),
    ("stage raised", None, "ProcessDied"),
    ("stage raised", "train", "PipelineCrashed"),
    ("restarted", None, "ProcessRestarted"),
    ("faults", "caught", "PipelineCrashed"),
    ("faults", "hung live", "ConsumerHung"),
    ("resting", "hung loader", "ConsumerHung"),
    ("faults", "stuck live", "PipelineStalled"),
    ("faults", "stuck loader", "PipelineStalled"),
    ("faults", "starved", "ConsumerStarved"),
    ("ours", NAME, "ConsumerStarved"),
    ("faults", "behind", "Lagging"),
    ("faults", "unwritten", "WriteFailing"),
    ("faults", "skipping", "ManyItemsFailing"),
    ("faults", "skipping", "ErrorsRising"),
    ("faults", "overloaded", "RequestsRefused"),
    ("site", "detector", "CameraDown"),
    ("site", ODD_LABEL, "FramesDropped"),
    ("ours", "cameras", "FramesDropped"),
}
# True as well, if a scrape happens to fall at the right moment.
POSSIBLE = {
    ("restarted", None, "ProcessDied"),
    ("stage raised", "train", "ErrorsRising"),
    ("faults", "caught", "ErrorsRising"),
    ("benchmark", "ours", "ConsumerStarved"),
}
