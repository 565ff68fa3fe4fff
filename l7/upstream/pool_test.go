package upstream

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"
)

func TestADialEndsWithItsCallerAndLeavesNoSocket(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	ctx, leave := context.WithCancel(t.Context())
	dialed := make(chan error)
	go func() {
		_, err := NewPool(Address{Network: "tcp", Location: listener.Addr().String(), TLS: true}).Dial(ctx, time.Hour)
		dialed <- err
	}()
	// The engine never answers the handshake.
	engine, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer engine.Close()
	leave()
	_ = engine.SetReadDeadline(time.Now().Add(time.Minute))
	if _, err := io.Copy(io.Discard, engine); err != nil {
		t.Fatalf("the connection was not closed: %v", err)
	}
	if err := <-dialed; !errors.Is(err, context.Canceled) {
		t.Errorf("the dial ended with %v", err)
	}
}
