package openai

import (
	"fmt"
	"net/http"
)

// Error is an answer that the balancer makes itself.
type Error struct {
	Status int
	// Code is stable, for programs. Message is for people.
	Code, Message string
	// Param names the field at fault, if one is.
	Param string
	// RetryAfterSeconds, if set, becomes the Retry-After header.
	RetryAfterSeconds int
}

// Errorf makes an Error.
func Errorf(status int, code, format string, args ...any) *Error {
	return &Error{Status: status, Code: code, Message: fmt.Sprintf(format, args...)}
}

// RetryLater makes a 503 that SDKs retry.
func RetryLater(code, format string, args ...any) *Error {
	e := Errorf(http.StatusServiceUnavailable, code, format, args...)
	e.RetryAfterSeconds = 1
	return e
}

func (e *Error) Error() string { return e.Message }

// About names the field at fault.
func (e *Error) About(param string) *Error {
	e.Param = param
	return e
}

// Envelope returns the JSON body, in OpenAI's shape or in Anthropic's.
func (e *Error) Envelope(anthropic bool) []byte {
	if anthropic {
		return fmt.Appendf(nil, `{"type":"error","error":{"type":"%s","message":%s,"code":"%s"}}`+"\n",
			e.kind("api_error"), Quote(e.Message), e.Code)
	}
	param := []byte("null")
	if e.Param != "" {
		param = Quote(e.Param)
	}
	return fmt.Appendf(nil, `{"error":{"message":%s,"type":"%s","param":%s,"code":"%s"}}`+"\n",
		Quote(e.Message), e.kind("server_error"), param, e.Code)
}

func (e *Error) kind(serverError string) string {
	switch {
	case e.Status == http.StatusUnauthorized:
		return "authentication_error"
	case e.Status == http.StatusNotFound:
		return "not_found_error"
	case e.Status == http.StatusRequestEntityTooLarge:
		return "request_too_large"
	case e.Status == http.StatusTooManyRequests:
		return "rate_limit_error"
	case e.Status >= 500:
		return serverError
	}
	return "invalid_request_error"
}
