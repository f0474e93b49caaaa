package actions

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

var (
	embedded = regexp.MustCompile(`\$\{\{(.*?)\}\}`)
	operand  = regexp.MustCompile(`'[^']*'|[A-Za-z][\w.-]*\(?`)
	status   = regexp.MustCompile(`\b(success|failure|cancelled|always)\(`)
)

// scope is what expressions can see. Every value is text, and only the empty one and "false" are false.
type scope struct {
	testing.TB
	values    map[string]string // by path, such as needs.plan.result
	workspace string
	succeeded bool
	failed    bool
}

// expand replaces each ${{ }}.
func (s *scope) expand(text string) string {
	return embedded.ReplaceAllStringFunc(text, func(match string) string { return s.evaluate(match[3 : len(match)-2]) })
}

// holds judges an if. Unless that asks how things stand, they must have gone well.
func (s *scope) holds(condition string) bool {
	if !s.succeeded && !status.MatchString(condition) {
		return false
	}
	return condition == "" || isTrue(s.evaluate(embedded.ReplaceAllString(condition, "$1")))
}

func isTrue(value string) bool { return value != "" && value != "false" }

// evaluate puts Go's strings in place of the operands, since the operators are Go's already.
func (s *scope) evaluate(expression string) string {
	tree, err := parser.ParseExpr(operand.ReplaceAllStringFunc(expression, func(word string) string {
		switch {
		case strings.HasSuffix(word, "("):
			return word
		case strings.HasPrefix(word, "'"):
			return strconv.Quote(strings.Trim(word, "'"))
		}
		return strconv.Quote(s.values[word])
	}))
	if err != nil {
		s.Fatalf("%s: %v", expression, err)
	}
	return s.value(tree)
}

func (s *scope) value(node ast.Expr) string {
	switch n := node.(type) {
	case *ast.BasicLit:
		text, _ := strconv.Unquote(n.Value)
		return text
	case *ast.ParenExpr:
		return s.value(n.X)
	case *ast.UnaryExpr:
		return fmt.Sprint(!isTrue(s.value(n.X)))
	case *ast.BinaryExpr:
		switch x, y := s.value(n.X), s.value(n.Y); {
		case n.Op == token.EQL || n.Op == token.NEQ:
			return fmt.Sprint(strings.EqualFold(x, y) == (n.Op == token.EQL))
		case n.Op == token.LOR && isTrue(x), n.Op == token.LAND && !isTrue(x):
			return x
		case n.Op == token.LOR || n.Op == token.LAND:
			return y
		}
	case *ast.CallExpr:
		switch fmt.Sprint(n.Fun) {
		case "cancelled":
			return "false"
		case "always":
			return "true"
		case "failure":
			return fmt.Sprint(s.failed)
		case "fromJSON":
			return s.value(n.Args[0])
		case "hashFiles":
			files, _ := filepath.Glob(filepath.Join(s.workspace, s.value(n.Args[0])))
			return strings.Join(files, " ")
		}
	}
	s.Fatalf("this stand-in cannot evaluate %+v", node)
	return ""
}
