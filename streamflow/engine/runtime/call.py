from streamflow.engine.runtime.worker_step import Executor as Executor
