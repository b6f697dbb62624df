global:
  scrape_interval: 5s
  scrape_timeout: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: streamflow
    file_sd_configs:
      - files: [targets.yml]

  # A process whose code keeps the GIL may need longer than that for each answer. This tells it from one that hangs.
  - job_name: streamflow-patient
    metrics_path: /up
    scrape_interval: 1m
    scrape_timeout: 1m
    file_sd_configs:
      - files: [targets.yml]
