# For Prometheus, vmagent or VictoriaMetrics (-promscrape.config).
# The alerts and the dashboard expect the job to be named warmpath.
scrape_configs:
  - job_name: warmpath
    scrape_interval: 10s
    # An admin listener beyond loopback has a token. This is the file of admin.read_token:
    # bearer_token_file: /etc/warmpath/admin-read-token
    static_configs:
      - targets: ["127.0.0.1:9190"]
