// Package monitoring holds the scrape configuration, the alert rules and the Grafana dashboard.
package monitoring
