package config

import (
	"net"
	"strings"

	"warmpath/daemon/kvevents"
)

// KVEvents says where an engine publishes its cache events. An address to connect to may leave out
// its host, as in tcp://:5557, and then means the engine's.
type KVEvents struct {
	Connect string `yaml:"connect"`
	Bind    string `yaml:"bind"`
	Replay  string `yaml:"replay"`
	Topic   string `yaml:"topic"`
}

func (k *KVEvents) setShorthand(address string) error {
	k.Connect = address
	return nil
}

// Options are those of a subscriber to an engine on that host.
func (k *KVEvents) Options(host string) kvevents.Options {
	onHost := func(address string) string {
		// The star is how the engine's own configuration writes it.
		for _, start := range []string{"tcp://:", "tcp://*:"} {
			if port, ok := strings.CutPrefix(address, start); ok {
				return "tcp://" + net.JoinHostPort(host, port)
			}
		}
		return address
	}
	return kvevents.Options{Connect: onHost(k.Connect), Bind: k.Bind, Replay: onHost(k.Replay), Topic: k.Topic}
}
