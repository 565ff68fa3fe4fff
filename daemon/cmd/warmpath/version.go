package main

import (
	"context"
	"fmt"
	"runtime"
)

func runVersion(_ context.Context, e *env, args []string) error {
	if _, err := e.parse(newFlags("version"), args, 0); err != nil {
		return err
	}
	_, err := fmt.Fprintf(e.stdout, "warmpath %s (%s, %s/%s)\n", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}
