// Package schedtest tests placement and admission from outside, through the real daemon.
package schedtest
