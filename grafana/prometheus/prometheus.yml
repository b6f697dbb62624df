global:
  scrape_interval: 1s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: streamflow
    file_sd_configs:
      - files: [targets.yml]
