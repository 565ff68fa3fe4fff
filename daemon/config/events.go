package config

import "warmpath/daemon/kvevents"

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
	return kvevents.Options{Connect: kvevents.OnHost(k.Connect, host), Bind: k.Bind, Replay: kvevents.OnHost(k.Replay, host), Topic: k.Topic}
}
