package main

import (
	"fmt"
	"strings"

	"warmpath/daemon/admin/api"
	"warmpath/daemon/peers"
	"warmpath/l7/router"
)

// withoutLeader says in words why a balancer places requests itself.
func withoutLeader(reason string) string {
	switch reason {
	case "no_leader":
		return "no leader has been elected"
	case "unreachable":
		return "the leader can't be reached"
	case "slow":
		return "the leader doesn't answer in time"
	case "declined":
		return "the leader can use none of the candidates"
	}
	return reason
}

// writePeers adds to the status of a balancer that has peers.
func writePeers(p *api.Peers, section func(rows int, heading string), row func(cells ...any)) {
	if p == nil {
		return
	}
	section(1, "SCHEDULING\tLEADER\tDEPUTY\tSTATE")
	for _, e := range p.Elections {
		state := "following"
		switch {
		case e.Leading:
			state = "leading"
		case e.DeputyStandsIn:
			state = because("the deputy stands in: "+withoutLeader(e.WithoutLeader), e.Error)
		case e.WithoutLeader != "":
			state = because("placing alone: "+withoutLeader(e.WithoutLeader), e.Error)
		}
		row(strings.Join(e.Models, ","), e.Leader, e.Deputy, state)
	}
	row(fmt.Sprintf("this is %s; placed by a leader %d, as the leader %d, without one %d", p.Address, p.PlacedByLeader, p.PlacedAsLeader, p.PlacedWithoutLeader))
	row(fmt.Sprintf("waiting at a leader %d; followers %d, with %d requests", p.Waiting, p.Followers, p.Guests))
	if p.Error != "" {
		row(because("these are the last known leaders", p.Error))
	}
}

// explainLeader is a sentence on whose explanation it is, or empty without peers.
func explainLeader(x *router.Explanation) string {
	switch {
	case x.WithoutLeader == peers.ByDeputy:
		return "The leader doesn't answer, so the deputy, " + x.Leader + ", would place it. These are its figures."
	case x.WithoutLeader != "":
		return because("This balancer would place it alone, because "+withoutLeader(x.WithoutLeader), x.Leader) + "."
	case x.Leader != "":
		return "The leader, " + x.Leader + ", would place it. These are its figures."
	}
	return ""
}
