package catalog

import (
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
	"gopkg.in/yaml.v3"

	"github.com/nodekiln/nodekiln/internal/base/slice"
)

// kind is a type of value in the catalog: how to read it, and how to describe it to an editor.
// When read returns false, it has reported why.
type kind[T any] struct {
	schema jsonschema.Schema
	read   func(value) (T, bool)
}

// refine gives a kind that goes on from what k has read.
func refine[T, U any](k kind[T], next func(value, T) (U, bool)) kind[U] {
	return kind[U]{k.schema, func(v value) (result U, ok bool) {
		if read, ok := k.read(v); ok {
			return next(v, read)
		}
		return result, false
	}}
}

// convert is refine for a step that cannot fail.
func convert[T, U any](k kind[T], next func(T) U) kind[U] {
	return refine(k, func(_ value, read T) (U, bool) { return next(read), true })
}

// withSchema describes k to an editor more closely than the kind that it refines does.
func (k kind[T]) withSchema(schema jsonschema.Schema) kind[T] { return kind[T]{schema, k.read} }

// verbatim is any single value, by its text: 1.30 stays 1.30, and 0644 stays 0644.
var verbatim = kind[string]{jsonschema.Schema{Types: []string{"string", "number", "boolean"}},
	func(v value) (string, bool) {
		if isNull(v.Node) {
			return "", v.fail("a value is missing", "give one, or remove the line")
		}
		return v.Value, v.is(yaml.ScalarNode, "give one value, in quotes if it holds a colon or brackets")
	}}

// line is one line of text, trimmed and not empty.
var line = refine(verbatim, func(v value, text string) (string, bool) {
	text = trim(text)
	switch {
	case text == "":
		return "", v.fail("the value is empty", "give one, or remove the line")
	case strings.ContainsAny(text, "\n\u0085\u2028\u2029") || controlChar.MatchString(text):
		return "", v.fail("the value holds a line break or a control character",
			"write it on one line, and check the next line's indentation")
	}
	return text, true
})

// word is a line that matches pattern once tidy has been at it.
func word(pattern, what, suggestion string, tidy func(string) string) kind[string] {
	matcher := regexp.MustCompile(pattern)
	return refine(line, func(v value, text string) (string, bool) {
		return tidy(text), matcher.MatchString(tidy(text)) || v.fail(quote(text)+" is not "+what, suggestion)
	}).withSchema(jsonschema.Schema{Types: []string{"string", "number"}, Pattern: pattern})
}

// enum is one of the choices, in any letter case.
func enum(choices ...string) kind[string] {
	k := refine(line, func(v value, text string) (string, bool) {
		if i := slices.IndexFunc(choices, func(c string) bool { return strings.EqualFold(c, text) }); i >= 0 {
			return choices[i], true
		}
		return "", v.fail("unknown value "+quote(text), "use "+oneOf(choices))
	})
	return k.withSchema(jsonschema.Schema{Enum: slice.Map(choices, func(choice string) any { return choice })})
}

// placed is something read, with where it stands, for checks that need more of the catalog.
type placed[T any] struct {
	is T
	at value
}

func withPlace[T any](k kind[T]) kind[placed[T]] {
	return refine(k, func(v value, read T) (placed[T], bool) { return placed[T]{read, v}, true })
}

// list leaves out bad items, so that the good ones are checked further.
func list[T any](item kind[T]) kind[[]T] {
	forms := []*jsonschema.Schema{{Types: []string{"array", "null"}, Items: &item.schema}, &item.schema}
	return kind[[]T]{jsonschema.Schema{AnyOf: forms}, func(v value) (result []T, ok bool) {
		items, ok := v.items()
		for _, each := range items {
			if read, ok := item.read(each); ok {
				result = append(result, read)
			}
		}
		return result, ok
	}}
}

// filled refuses an empty list or map.
func filled[T any](k kind[T], suggestion string) kind[T] {
	return refine(k, func(v value, read T) (T, bool) {
		empty := isNull(v.Node) || v.Kind != yaml.ScalarNode && len(v.Content) == 0
		return read, !empty || v.fail("nothing is listed", suggestion)
	})
}

// members is a map whose keys the user chooses, with the place of each key.
func members[T any](key kind[string], member kind[T]) kind[map[string]placed[T]] {
	schema := jsonschema.Schema{Types: []string{"object", "null"}, PropertyNames: &key.schema,
		AdditionalProperties: &member.schema}
	return kind[map[string]placed[T]]{schema, func(v value) (map[string]placed[T], bool) {
		entries, ok := v.entries(key.read)
		result := map[string]placed[T]{}
		for _, e := range entries {
			// A bad member stays, so that what refers to it is not reported as well.
			read, _ := member.read(e.value)
			result[e.name] = placed[T]{read, e.key}
		}
		return result, ok
	}}
}

// dictionary is a map whose keys the user chooses.
func dictionary[T any](key kind[string], member kind[T]) kind[map[string]T] {
	return convert(members(key, member), func(read map[string]placed[T]) map[string]T {
		result := make(map[string]T, len(read))
		for name, each := range read {
			result[name] = each.is
		}
		return result
	})
}

// either is a map, or a single value that is short for one.
func either[T any](short, full kind[T]) kind[T] {
	schema := jsonschema.Schema{AnyOf: []*jsonschema.Schema{&short.schema, &full.schema}}
	return kind[T]{schema, func(v value) (T, bool) {
		if v.Kind == yaml.ScalarNode {
			return short.read(v)
		}
		return full.read(v)
	}}
}

// field is one key of a map whose keys are fixed. It is read into a T.
type field[T any] struct {
	name    string
	schema  jsonschema.Schema
	example string // set if the key is required
	read    func(value, *T)
}

func optional[T, V any](name, description string, k kind[V], set func(*T, V)) field[T] {
	k.schema.Description = description
	return field[T]{name: name, schema: k.schema, read: func(v value, into *T) {
		if read, ok := k.read(v); ok {
			set(into, read)
		}
	}}
}

func required[T, V any](name, example, description string, k kind[V], set func(*T, V)) field[T] {
	f := optional(name, description, k, set)
	f.example = example
	return f
}

// object is a map of those fields and no others. When it fails, it still returns what it could read.
func object[T any](fields ...field[T]) kind[T] {
	schema := jsonschema.Schema{
		Types:                []string{"object", "null"},
		Properties:           map[string]*jsonschema.Schema{},
		AdditionalProperties: &jsonschema.Schema{Not: &jsonschema.Schema{}},
	}
	var names []string
	for _, f := range fields {
		names = append(names, f.name)
		schema.Properties[f.name] = &f.schema
		if f.example != "" {
			schema.Required = append(schema.Required, f.name)
			schema.Types, schema.Type = nil, "object"
		}
	}
	schema.PropertyOrder = names

	return kind[T]{schema, func(v value) (result T, ok bool) {
		before := len(v.p.problems)
		meant := map[string]bool{} // a misspelt key is one problem, not also a missing key
		entries, ok := v.entries(func(key value) (string, bool) {
			text, ok := verbatim.read(key)
			name, known := slice.Find(names, func(name string) bool { return fold(name) == fold(text) })
			if ok && !known {
				near, _ := nearest(fold(text), names)
				meant[near] = true
				return "", key.fail("unknown key "+quote(text), suggest(fold(text), names))
			}
			meant[name] = true
			return name, ok
		})
		if !ok {
			return result, false
		}
		for _, e := range entries {
			fields[slices.Index(names, e.name)].read(e.value, &result)
		}
		for _, f := range fields {
			if f.example != "" && !meant[f.name] {
				v.fail(f.name+" is missing", "add `"+f.name+": "+f.example+"`")
			}
		}
		return result, len(v.p.problems) == before
	}}
}

var date = refine(line, func(v value, text string) (time.Time, bool) {
	day, err := time.Parse(time.DateOnly, text)
	return day, err == nil || v.fail(quote(text)+" is not a date", "write year-month-day, as in 2027-02-28")
}).withSchema(jsonschema.Schema{Type: "string", Format: "date"})

var boolean = convert(enum("true", "false", "yes", "no"), func(is string) bool { return is == "true" || is == "yes" }).
	withSchema(jsonschema.Schema{Type: "boolean"})

var duration = refine(line, func(v value, text string) (time.Duration, bool) {
	d, err := time.ParseDuration(fold(text))
	return d, err == nil && d > 0 || v.fail(quote(text)+" is not a time above zero", "write one such as 90s, 10m or 2h")
})
