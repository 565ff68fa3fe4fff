package kvevents

// Connected reports whether a publisher has accepted the subscription and is still there.
func (s *Subscriber) Connected() bool { return s.problem.Load() == nil }
