package main

import (
	"context"
	"fmt"
	"net/http"

	"warmpath/daemon/admin/api"
)

func runReload(ctx context.Context, e *env, args []string) error {
	flags := newFlags("reload")
	connect := e.adminFlags(flags)
	if _, err := e.parse(flags, args, 0); err != nil {
		return err
	}
	client, err := connect()
	if err != nil {
		return err
	}
	var status api.Status
	if err := client.Call(ctx, http.MethodPost, "/api/reload", nil, &status); err != nil {
		return err
	}
	_, err = fmt.Fprintf(e.stdout, "The configuration is reloaded, with %s.\n", count(len(status.Endpoints), "endpoint"))
	return err
}
