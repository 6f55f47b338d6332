global:
  scrape_interval: 5s

scrape_configs:
  - job_name: hana
    # DNS names are resolved periodically, so every replica of a service is scraped.
    dns_sd_configs:
      - names: [transmitter, channel, receiver]
        type: A
        port: 9464
        refresh_interval: 5s
