package router

import (
	"fmt"
	"testing"
)

func someMembers(n int) (members []*member) {
	for i := range n {
		members = append(members, &member{Member: Member{Target: NewTarget(TargetOptions{URL: fmt.Sprint("http://engine", i)})}})
	}
	return members
}

func TestOwnersAreBoundedAndSurviveAnExport(t *testing.T) {
	members := someMembers(2)
	var old, successor Router
	const n = 2*ownersPerGeneration + 10
	for i := range n {
		old.owners.record(fmt.Sprint("resp_", i), members[i%2].Target)
	}
	if err := successor.ImportOwners(old.ExportOwners()); err != nil {
		t.Fatal(err)
	}
	for id, want := range map[int]*member{0: nil, n - ownersPerGeneration: members[0], n - 1: members[1]} {
		if got := successor.owners.find(fmt.Sprint("resp_", id), members); got != want {
			t.Errorf("response %d belongs to %v, want %v", id, got, want)
		}
	}
}

func FuzzImportOwners(f *testing.F) {
	f.Add([]byte(ownersFormat + "0123456789abcdef"))
	f.Add([]byte(ownersFormat + "short"))
	f.Add([]byte("warmpath-owners 2\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var p Router
		err := p.ImportOwners(data)
		if got := len(p.ExportOwners()); err != nil && got != len(ownersFormat) || err == nil && got > len(data) {
			t.Fatalf("%d bytes became %d, with error %v", len(data), got, err)
		}
	})
}
