package api

import (
	"context"
	"net/http"
	"time"
)

// upgradeTimeout outlasts the daemon's wait for its successor.
const upgradeTimeout = 3 * time.Minute

// Upgraded answers POST /api/upgrade.
type Upgraded struct {
	PID         int `json:"pid"`
	PreviousPID int `json:"previous_pid"`
}

// Upgrade has the daemon hand over to the executable that is now installed, and waits for the outcome.
func (c *Client) Upgrade(ctx context.Context) (Upgraded, error) {
	patient := *c
	patient.http = &http.Client{Transport: c.http.Transport, Timeout: upgradeTimeout}
	var done Upgraded
	err := patient.Call(ctx, http.MethodPost, "/api/upgrade", nil, &done)
	return done, err
}
