"""The stages that follow a source. Each file describes a stage, and compiles it into steps of the engine."""
