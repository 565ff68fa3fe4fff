package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"warmpath/daemon/doctor"
)

func TestDoctorExaminesAProcess(t *testing.T) {
	got := runCommand(t, "", "doctor", "--json", fmt.Sprint("--pid=", os.Getpid()))
	var findings []doctor.Finding
	if err := json.Unmarshal([]byte(got.stdout), &findings); err != nil || got.status != exitOK || len(findings) != 6 {
		t.Errorf("got %+v (%v)", got, err)
	}
	if got := runCommand(t, "", "doctor", "--pid=-1"); got.status != exitFailure || !strings.Contains(got.stderr, "no process") {
		t.Errorf("got %+v", got)
	}
}
