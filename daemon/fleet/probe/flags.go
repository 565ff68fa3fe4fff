package probe

import (
	"context"
	"net/http"

	"warmpath/l7/dialect"
)

// Flags reads the launch options that change how an engine takes requests. One that doesn't tell has none.
func (c *Client) Flags(ctx context.Context, d *dialect.Dialect) (dialect.Flags, error) {
	if d.FlagsPath == "" {
		return dialect.Flags{}, nil
	}
	answer, err := c.do(ctx, http.MethodGet, d.FlagsPath, nil)
	if Answered(err) {
		return dialect.Flags{}, nil
	}
	if err != nil {
		return dialect.Flags{}, err
	}
	return d.ParseFlags(answer), nil
}
