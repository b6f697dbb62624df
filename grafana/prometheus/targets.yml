# The default port of serve_metrics(), for eight ranks. Prometheus reads this file again whenever it changes.
- targets:
    - 127.0.0.1:19100
    - 127.0.0.1:19101
    - 127.0.0.1:19102
    - 127.0.0.1:19103
    - 127.0.0.1:19104
    - 127.0.0.1:19105
    - 127.0.0.1:19106
    - 127.0.0.1:19107
