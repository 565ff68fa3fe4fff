package discovery

// Export returns each source's last answer, for a successor.
func (d *Discovery) Export() []byte { return d.known.Export() }

// Inherit takes a predecessor's Export, for the sources that are down at the start. Call it before Configure.
func (d *Discovery) Inherit(data []byte) error { return d.known.Inherit(data) }
