package main

import (
	"context"
	"fmt"
)

func runUpgrade(ctx context.Context, e *env, args []string) error {
	flags := newFlags("upgrade")
	connect := e.adminFlags(flags)
	if _, err := e.parse(flags, args, 0); err != nil {
		return err
	}
	client, err := connect()
	if err != nil {
		return err
	}
	done, err := client.Upgrade(ctx)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(e.stdout, "Process %d now serves. Process %d exits when its streams end.\n", done.PID, done.PreviousPID)
	return err
}
