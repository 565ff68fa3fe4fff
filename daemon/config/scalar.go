package config

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// Path names a file or folder. In a file, a relative one starts from that file's folder.
type Path string

// zeroValue tells what stands for a 0 written at a key. The parts of the daemon read zero as
// "use the default", which is never what someone who writes 0 means, so elsewhere 0 is refused.
func zeroValue(schema string) (value int64, allowed bool) {
	switch schema {
	case "breaker.slow_start", "scheduler.max_hold", "scheduler.max_cache_wait", "queue.size":
		return -1, true
	case "timeouts.heartbeat", "shutdown_delay", "tracing.sample_ratio", "shutdown_grace", "tokenizer.cpus[]", "aliases.NAME.NAME", "rules[].min_tokens",
		"endpoints[].max_requests", "endpoint_defaults.max_requests", "pools.NAME.max_requests", "tenants.NAME.max_requests":
		return 0, true
	}
	return 0, false
}

func setScalar(v reflect.Value, text, schema string) error {
	if v.Kind() == reflect.String {
		v.SetString(strings.TrimSpace(text))
		return nil
	}
	if v.Kind() == reflect.Bool {
		on, err := parseBool(text)
		v.SetBool(on)
		return err
	}
	var number float64
	var err error
	switch {
	case v.Type() == reflect.TypeFor[time.Duration]():
		number, err = parseDuration(text)
	case strings.HasSuffix(schema, "_bytes"):
		number, err = parseBytes(text)
	default:
		number, err = parseNumber(text)
	}
	zero, zeroAllowed := zeroValue(schema)
	switch {
	case err != nil:
		return err
	case number < 0:
		return fmt.Errorf("%s is negative", text)
	case number == 0 && !zeroAllowed:
		return errors.New("must be above 0; leave the key out for its default")
	case number == 0:
		number = float64(zero)
	}
	switch {
	case v.CanFloat():
		v.SetFloat(number)
	case number != math.Trunc(number):
		return fmt.Errorf("%s is not a whole number", text)
	case math.Abs(number) > limitOf(v, schema):
		return fmt.Errorf("%s is too large", text)
	default:
		v.SetInt(int64(number))
	}
	return nil
}

// limitOf keeps values far enough from overflow that the parts may add and multiply them.
func limitOf(v reflect.Value, schema string) float64 {
	switch {
	case v.Type() == reflect.TypeFor[time.Duration]():
		return float64(365 * 24 * time.Hour)
	case strings.HasSuffix(schema, "_bytes"):
		return 1 << 40
	}
	return math.MaxInt32
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither true nor false", text)
}

// parseNumber reads decimal whatever the leading zeros.
func parseNumber(text string) (float64, error) {
	number, err := strconv.ParseFloat(strings.ReplaceAll(strings.TrimSpace(text), "_", ""), 64)
	if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
		return 0, fmt.Errorf("%q is not a number; write plain digits, such as 8192", text)
	}
	return number, nil
}

func parseDuration(text string) (float64, error) {
	duration, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err == nil {
		return float64(duration), nil
	}
	if _, err := parseNumber(text); err == nil {
		return 0, fmt.Errorf("%s has no unit; write %[1]ss for seconds or %[1]sms for milliseconds", text)
	}
	return 0, fmt.Errorf("%q is not a duration; write it like 250ms, 30s, 5m or 1h", text)
}

func parseBytes(text string) (float64, error) {
	// The library would drop a decimal comma, and read 1,5 GiB as 15.
	size, err := humanize.ParseBytes(strings.ReplaceAll(text, "_", ""))
	if err != nil || strings.Contains(text, ",") {
		return 0, fmt.Errorf("%q is not a size; write it like 65536, 512KiB or 1.5GiB", text)
	}
	return float64(size), nil
}
