global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [../prometheus/alerts.yml]

scrape_configs:
  - job_name: shuntly
    static_configs:
      - targets: ["shuntly:9150"]
